from glmpatch.host.files import MissingFileError, UnreadableFileError, read_json

__all__ = ["MissingFileError", "UnreadableFileError", "read_json"]
