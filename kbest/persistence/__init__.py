"""The JSON model format. It works on plain records, below the models. `data/` has the bundled models."""

from kbest.persistence.saving import StorableModel, save_model

__all__ = ["StorableModel", "save_model"]
