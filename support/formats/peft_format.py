from support.formats.weight_formats import Adapter  # noqa: F401
