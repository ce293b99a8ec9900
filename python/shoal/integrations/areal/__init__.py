"""An AReaL scheduler whose roles are meshes. Importing this module imports AReaL."""

from .._versions import require

require("areal", "1.0.4", "1.0.5")  # before the imports, which another version may not have

from ._scheduler import ShoalScheduler  # noqa: E402

__all__ = ["ShoalScheduler"]
