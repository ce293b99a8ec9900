"""Reads a text file that a user wrote."""

from pathlib import Path

from shoal.recipes import BadInput


def read_text(path: Path, errors: str = "strict") -> str:
    """UTF-8, or UTF-16 with its mark, with each line ending in a bare newline. `errors` is as for codecs."""
    try:
        import webencodings
    except ImportError:
        raise BadInput(f"reading {path} needs webencodings. Run: pip install webencodings") from None
    try:
        text: str = webencodings.decode(path.read_bytes(), "utf-8", errors)[0]
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(
            f"{path}, line {line}: not UTF-8 text (byte {error.object[error.start]:#x}). It may be in a "
            "Windows code page, as Excel's plain CSV is. Save it as UTF-8, which Excel calls 'CSV UTF-8'"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
