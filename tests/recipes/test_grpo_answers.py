import pytest

from shoal.recipes.grpo._data.answers import is_correct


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
        ("So half, or 50%.", "50%"),
        ("0.5", r"50\%"),
        ("50 percent", "0.5"),
        ("1,000,000", "1E+06"),
        ("It costs 5 €", "€5"),
        ("**Paris**", "Paris"),
        ("The capital is **Paris**.", "Paris"),
        ('**Final answer:** "Paris"', "Paris"),
        ("<think>Rome?</think>Paris", "Paris"),
        ("<answer> Paris </answer> Bye", "Paris"),
        ("<|channel|>final<|message|>Paris", "Paris"),
        ("NYC", ["New York", "NYC"]),
        ("*", "*"),
        ("1, 2", "1,2"),
        ("Answer: B", "B"),
        ("The correct option is (B), as 2 > 1.", "B"),
        ("The answer is B because A is false.", "(B)"),
        ("**B. Paris**\nIt lies on the Seine.", "B"),
        (r"$\boxed{\text{B}}$", "B"),
        ("b", "B"),
        ("E. coli", ["B", "E. coli"]),
        ("Paris", ["B", "Paris"]),
        (r"\boxed{72}, in 2 steps", "72"),
        (r"\boxed{\$1{,}200 \text{ a month}}", "1200"),
        (r"\boxed{\dfrac{4}{18}}", r"\frac{2}{9}"),
        ("It is 2/9.", r"\frac{2}{9}"),
        (r"So it is $\frac{1}{2}$", "0.5"),
        (r"\boxed{\frac12}", r"Halve it: $\boxed{1/2}$. Done."),
        (r"\boxed{45^\circ, 135^\circ}", r"45^{\circ},135^{\circ}"),
        (r"\boxed{90}", r"90^\circ"),
        (r"\boxed{(3, \pi/2)}", r"\left( 3, \frac{\pi}{2} \right)"),
        (r"We get \(52_8\).", "52_8"),
        ("Evelyn", r"\text{Evelyn}"),
        ("72", "Add them.\nThe answer is: 72"),
        ("Answer: 72\nExplanation: 48 + 24", "72"),
        ("The answer is 72. It took 2 steps.", "72"),
        ("The answer is 48 + 24 = 72", "72"),
        ("She sold **72** clips in 2 months.", "72"),
        ("**3.** The total is 72", "72"),
        ("#### 72 clips\nin 2 months", "72"),
        (r"\boxed{1\,000}", "1000"),
        ("\N{EN DASH}5", "-5"),
        ("The capital of Japan is Tokyo!", "Tokyo"),
        ("It is **Tokyo**.\n\nEdo was its name.", "Tokyo"),
        ("# 'Tokyo'", "Tokyo"),
        ("O\u2019Brien", "O'Brien"),
        ("So the side is 5 cm.", "5 cm"),
        ("Yes, it floats.", ["true", "yes"]),
        ("The right one is C.", "C"),
        ("Answer: [C]", "C"),
        ("The final answer is $B$. I hope it is correct.", "B"),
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
        ("0.5%", "50%"),
        ("The answer is 5.\nNo, 7.", "5"),
        (r"\boxed{7} and not 5", "5"),
        (r"\boxed{5 or 7}", "5"),
        (r"So it is $\frac{1}{2}$", "2"),
        ("It is x^2", "2"),
        (r"It is $2\pi$", "2"),
        (r"\boxed{\frac{9}{2}}", r"\frac{2}{9}"),
        ("silent", "listen"),
        ("2024-05-01", "2024-01-05"),
        ("3,1,2", "1,2,3"),
        ("Answer: A or B", "A"),
        ("Answer: A, B", "A"),
        ("Answer: A cat", "A"),
        ("Answer: B\nAnswer: C", "B"),
        ("A. Rome\nB. Paris", "B"),
        ("A. 1\nB. 2", ["B", "2"]),
        ("Answer: A. It is not 2", ["B", "2"]),
        ("The answer is 99, not 72.", "72"),
        ("Answer: 99\nCheck: 48 + 24 = 72", "72"),
        ("\N{EN DASH}5", "5"),
        ("It is √2", "2"),
        ("A is wrong.\nTry again.", "A"),
        ("It is not Paris", "Paris"),
        ("Answer: Rome, though some say it is Paris", "Paris"),
        ("Answer: 1, 2", "1"),
        ("No one knows.", "no"),
    ],
)
def test_wrong(completion, answer):
    assert not is_correct(completion, answer)


@pytest.mark.parametrize("by_maths", [False, True])
@pytest.mark.parametrize(
    ("completion", "answer", "is_complete"),
    [
        (r"So \boxed{7}. To check, we", "7", True),
        ("3 + 4\n#### 7\nNext, 5", "7", True),
        ("7", "7", True),
        (r"\frac{1}{2}", r"\frac{1}{2}", True),
        ("Paris.", "Paris", True),
        ("B", "B", True),
        ("First she has 7", "7", False),
        ("7,7,7", "7", False),
        ("3+4", "7", False),
        (r"So \boxed{7", "7", False),
        ("Cities:\nParis", "Paris", False),
        ("The answer is B", "B", False),
    ],
)
def test_a_truncated_completion_earns_only_with_a_complete_answer(completion, answer, is_complete, by_maths):
    assert is_correct(completion, answer, truncated=True, by_maths=by_maths) == is_complete


def test_math_verify_reads_the_whole_completion_if_asked():
    texts = [r"So $\boxed{0.5}$", r"It is $\frac{2}{4}$.", "The answer is 1/3", "No idea"]
    for answer in r"\frac{1}{2}", r"Halve it: $\boxed{1/2}$", "Halve it,\nto get $1/2$.", "0.5":
        assert [is_correct(text, answer, by_maths=True) for text in texts] == [True, True, False, False]
    assert is_correct("The answer is 72, in 2 steps", "72", by_maths=True)
    assert is_correct(r"\boxed{\text{4:30 p.m.}}", r"\text{4:30 p.m.}", by_maths=True)
