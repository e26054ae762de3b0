"""A reference trainer of draft models, and the measure of their acceptance.

It is code to read and copy. Only its commands, `train`, `evaluate` and `export`, are public.
"""

__all__: list[str] = []
