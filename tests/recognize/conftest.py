from layers.conftest import calls

__all__ = ["calls"]
