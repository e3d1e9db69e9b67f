"""Judges a server from outside: the gate, the benchmark and the demo."""

# Has a script's dry run call the doctor, for a node of this kind of GPU.
ASSUME_VARIABLE = "_GLMPATCH_ASSUME"
