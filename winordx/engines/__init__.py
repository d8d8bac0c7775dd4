"""The routes by which a model is asked about changed series. All of it is private."""

__all__: list[str] = []
