"""The runs behind the figures and the command line. All of it is private."""

__all__: list[str] = []
