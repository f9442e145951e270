"""The SGLang adapter. plugin.py is where SGLang enters it, and docs/sglang.md is its manual."""
