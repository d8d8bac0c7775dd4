"""How a model is borrowed, called and read. All of it is private."""

__all__: list[str] = []
