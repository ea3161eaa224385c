"""Fitting a model to a user's history: in closed form, and then by fine-tuning."""

from dts_stream.model.training.train import train

__all__ = ["train"]
