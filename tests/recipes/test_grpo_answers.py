import pytest

from shoal.recipes.grpo._answers import is_correct


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        ("7.", "7"),
        ("7 Bob", "7"),
        ("48 + 24 = 72 clips.", "72"),
        ("She pays $1,234.50", "1234.5"),
        ("1200", "1,200"),
        ("It falls to -3", "-3"),
        ("5-3", "3"),
        ("1,2", "2"),
        ("about .5", "0.5"),
        ("#### 2. Total\n48+24 = 72\nThe answer is 72.", "72"),
        ("#### Answer\nParis", "Paris"),
        ("2/4", "0.5"),
        ("so...5", "5"),
        ("#### 10\nQuestion 2:", "10"),
        ("Let me think.\n  paris.\n", "Paris"),
        ("#### 1/2\nDone", "1/2"),
    ],
)
def test_right(completion, answer):
    assert is_correct(completion, answer)


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        ("", "7"),
        ("", "Paris"),
        ("72", "7"),
        ("7.5", "7"),
        ("-7", "7"),
        ("7 or 8", "7"),
        ("#### Step 2: Total\nThe answer is 99.", "2"),
        ("\N{MINUS SIGN}5", "5"),
        ("1/2", "2"),
        ("not Paris", "Paris"),
        ("2", "1/2"),
    ],
)
def test_wrong(completion, answer):
    assert not is_correct(completion, answer)
