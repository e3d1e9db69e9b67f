"""Compares the tensors that a checkpoint stores with those that vLLM will look for."""

import math
import re
from collections import defaultdict

from glmpatch.checkpoint import schema
from glmpatch.checkpoint.configs import Config
from glmpatch.checkpoint.findings import Finding, Use
from glmpatch.checkpoint.schema import BLOCK, Mlp, Part, Plain
from glmpatch.checkpoint.shard_reader import FLOATS, Stored, read_floats

_SCALES = ("weight_scale", "weight_scale_2", "input_scale", "weight_scale_inv")
# vLLM 0.35.0 skips these, the cache scales included, or replaces them with the target's.
_OPTIONAL = re.compile(r"\.([qkv]_scale|kv_scale|[qkv]_zero_point|bias|g_idx|inv_freq)$")
_OPTIONAL_IN_MTP = ("embed_tokens.weight", "shared_head.head.weight")
# As torch.allclose, with which vLLM compares gate's and up's scale, but with no absolute slack.
_SAME_SCALE = 1e-5

_MISSING = "tensors are missing"
_UNEXPECTED = "tensors have no place in the model that the config describes, which stops vLLM"
_MISMATCHED = "tensors disagree with the config in type or shape"
_NOT_IGNORED = "modules are not in the config's ignore list, so vLLM expects them in NVFP4"
_IGNORED = "modules are quantised, but are in the config's ignore list"
_BAD_SCALE = "scales are zero, negative or not finite"
_BAD_BIAS = "router biases are not finite"
_WARNINGS = (
    _UNCALIBRATED := (
        "input scales are zero, as for an expert that calibration never reached. vLLM ignores them "
        "on Hopper and takes the layer's largest on Blackwell; only --moe-backend cutlass fails"
    ),
    _ROUNDED_BIAS := "router biases are not F32, and the rounding changes which experts are chosen",
    _UNEQUAL_EXPERTS := (
        "routed experts have unequal global scales for gate and up. "
        "Stock vLLM on Blackwell uses gate's for both; glmpatch keeps them apart"
    ),
    _UNEQUAL_LINEAR := (
        "dense or shared MLPs have unequal global scales for gate and up. "
        "Stock vLLM uses the larger for both; glmpatch keeps them apart"
    ),
)


def check_tensors(config: Config, stored: dict[str, Stored], *, mtp: bool) -> list[Finding]:
    """One finding for each kind of fault, with all the tensors that have it."""
    checker = _Checker(config, stored)
    for item in schema.model_tensors(config, mtp=mtp):
        if isinstance(item, Plain):
            checker.plain(item)
        else:
            checker.mlp(item)
    checker.values()
    checker.leftovers()
    return [
        Finding(problem not in _WARNINGS, f"These {problem} ({len(names):,}):", names, uses)
        for (problem, uses), names in checker.faults.items()
    ]


def _pooled(name: str) -> str:
    """The same for all the input scales of which vLLM takes the largest."""
    return re.sub(r"(?<=\.experts)\.\d+", "", name).replace(".up_proj.", ".gate_proj.")


class _Checker:
    def __init__(self, config: Config, stored: dict[str, Stored]) -> None:
        self.faults: dict[tuple[str, frozenset[Use]], list[str]] = defaultdict(list)
        self._left = dict(stored)
        self._ignore = config["quantization_config"]["ignore"]
        self._fp4_activations = config["quantization_config"]["fp4_activations"]
        layer = config["num_hidden_layers"]
        self._mtp_prefix = (f"model.layers.{layer}.",) * config["num_nextn_predict_layers"]
        self._to_read: dict[Stored, str] = {}

    def plain(self, tensor: Plain) -> None:
        module, _, leaf = tensor.name.rpartition(".")
        if leaf == "weight" and self._take_if_quantised(module):
            self._report(f"modules are quantised, but the {tensor.part} must stay BF16", module)
            return
        stored = self._take(tensor.name, FLOATS, tensor.shape)
        if stored and leaf == "e_score_correction_bias":
            self._to_read[stored] = tensor.name
            if stored.dtype != "F32":
                self._report(_ROUNDED_BIAS, tensor.name)
        # vLLM builds the other modules in BF16 whatever the ignore list says.
        follows_list = tensor.part in (Part.ATTENTION, Part.HEAD) or module.endswith(".wq_b")
        if follows_list and not schema.is_excluded(module, self._ignore):
            self._report(_NOT_IGNORED, module)

    def mlp(self, mlp: Mlp) -> None:
        for projection, shape in mlp.shapes.items():
            quantised = schema.is_quantised(mlp, projection, self._ignore)
            for index in range(mlp.count):
                module = mlp.module(index, projection)
                if quantised:
                    self._nvfp4(module, *shape)
                elif self._take_if_quantised(module):
                    self._report(_IGNORED, module)
                else:
                    self._take(f"{module}.weight", FLOATS, shape)

    def values(self) -> None:
        scales, zeros = {}, []
        for stored, values in read_floats(self._to_read):
            name = self._to_read[stored]
            if name.endswith("bias"):
                if not all(map(math.isfinite, values)):
                    self._report(_BAD_BIAS, name)
            elif 0 < values[0] < math.inf:
                scales[name] = values[0]
            elif values[0] == 0 and name.endswith(".input_scale"):
                zeros.append(name)
            else:
                self._report(_BAD_SCALE, name, f"is {values[0]}")
        calibrated = {_pooled(name) for name in scales} if zeros else set()
        for name in zeros:
            self._report(
                _UNCALIBRATED if _pooled(name) in calibrated else _BAD_SCALE, name, "is 0.0"
            )
        for name, gate in scales.items():
            block, found, _ = name.partition(".gate_proj.weight_scale_2")
            up = scales.get(f"{block}.up_proj.weight_scale_2") if found else None
            if up and not math.isclose(gate, up, rel_tol=_SAME_SCALE):
                problem = _UNEQUAL_EXPERTS if ".experts." in block else _UNEQUAL_LINEAR
                self._report(problem, block, f"has up / gate = {up / gate:.5g}")

    def leftovers(self) -> None:
        for name in self._left:
            shared = name.startswith(self._mtp_prefix) and name.endswith(_OPTIONAL_IN_MTP)
            if not shared and not _OPTIONAL.search(name):
                self._report(_UNEXPECTED, name)

    def _nvfp4(self, module: str, rows: int, columns: int) -> None:
        weight = self._left.get(f"{module}.weight")
        if weight and weight.dtype in FLOATS:
            self._report(_NOT_IGNORED, module)
            del self._left[f"{module}.weight"]
            return
        self._take(f"{module}.weight", ("U8",), (rows, columns // 2))
        self._take(f"{module}.weight_scale", ("F8_E4M3",), (rows, columns // BLOCK))
        scalars = [f"{module}.weight_scale_2", f"{module}.input_scale"]
        if not self._fp4_activations:
            self._left.pop(scalars.pop(), None)
        for name in scalars:
            if stored := self._take(name, FLOATS, ()):
                self._to_read[stored] = name

    def _take(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> Stored | None:
        """The tensor, if it is as wanted. Either way it is accounted for."""
        stored = self._left.pop(name, None)
        if stored is None:
            self._report(_MISSING, name)
        elif stored.dtype not in dtypes or (stored.shape or (1,)) != (shape or (1,)):
            wanted = f"{'/'.join(dtypes)} {list(shape)}"
            self._report(_MISMATCHED, name, f"is {stored.dtype} {list(stored.shape)}, not {wanted}")
        else:
            return stored
        return None

    def _take_if_quantised(self, module: str) -> bool:
        names = [f"{module}.{leaf}" for leaf in ("weight", *_SCALES)]
        weight = self._left.get(names[0])
        if weight is None or weight.dtype not in ("U8", "I8", "F4", "F8_E4M3", "F8_E5M2"):
            return False
        for name in names:
            self._left.pop(name, None)
        return True

    def _report(self, problem: str, name: str, detail: str = "") -> None:
        uses = set()
        if name.startswith(self._mtp_prefix):
            uses.add(Use.MTP)
        if name.endswith(".input_scale") and problem in (_MISSING, _BAD_SCALE):
            uses.add(Use.INPUT_SCALES)
        self.faults[problem, frozenset(uses)].append(f"{name} {detail}".rstrip())
