"""The tool of `--task calculator`. It does exact arithmetic, and runs no code."""

import ast
import operator
import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

_ARITHMETIC = re.compile(r"[0-9.+\-*/^() ]{1,200}")
_MOST_BITS = 1000  # of any numerator or denominator on the way


def calculator(expression: str) -> str:
    """Does arithmetic.

    Args:
        expression: Such as 2 * 3.
    """
    # The docstring is in every prompt, so it is short.
    if not isinstance(expression, str) or not _ARITHMETIC.fullmatch(expression):
        raise ValueError("give up to 200 characters of numbers, brackets and + - * / ^")
    text = expression.strip().replace("^", "**")
    try:
        value = _value(ast.parse(text, mode="eval").body, text)
    except SyntaxError:
        raise ValueError("that is not an arithmetic expression") from None
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    return str(value) if value.denominator == 1 else f"{Decimal(value.numerator) / value.denominator:.12g}"


def _value(node: ast.expr, text: str) -> Fraction:
    match node:
        case ast.Constant(value=int() | float()):  # from its text, since 0.1 is no float
            return Fraction(text[node.col_offset : node.end_col_offset])
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            return _value(operand, text) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATIONS:
            value = _OPERATIONS[type(sign)](_value(left, text), _value(right, text))
            _check_size(value)
            return value
    raise SyntaxError


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    if exponent.denominator != 1:
        raise ValueError("an exponent must be a whole number")
    _check_size(base, times=abs(exponent.numerator))  # before the work is done
    return base**exponent.numerator


def _check_size(value: Fraction, times: int = 1) -> None:
    if (max(abs(value.numerator), value.denominator).bit_length() - 1) * times > _MOST_BITS:
        raise ValueError("the result has too many digits")


_OPERATIONS: dict[type[ast.operator], Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: _power,
}
