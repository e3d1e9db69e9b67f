from glmpatch.host.files import replace_file

__all__ = ["replace_file"]
