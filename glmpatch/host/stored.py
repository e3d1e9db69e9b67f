from glmpatch.host.files import read_stored as load
from glmpatch.host.files import validated

__all__ = ["load", "validated"]
