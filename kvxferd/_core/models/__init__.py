"""Layouts from Hugging Face model configs."""
