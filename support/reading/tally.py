from support.reading.report import Report  # noqa: F401
