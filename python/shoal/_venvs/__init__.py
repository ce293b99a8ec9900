"""Python environments that uv builds. Workers import `use` as they boot, so this file imports nothing."""
