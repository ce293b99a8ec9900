"""Found only where the compiled module of this name is missing. `_core.pyi` describes that one."""

raise ImportError("Shoal's C++ core is not built for this Python. In a clone, run: pip install .")
