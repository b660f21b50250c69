"""The built-in reward `answer`."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from trl.rewards import accuracy_reward

from tunewell.tasks.grpo import built_in_rewards

RIGHT = [
    (r"\boxed{\frac{1}{2}}", r"$\frac{1}{2}$"), (r"\boxed{\frac{1}{2}}", r"\frac{1}{2}"),
    (r"\boxed{\frac{1}{2}}", 0.5), ("It is 1/2.", r"\dfrac12"), ("The answer is 42.", "$42$"),
    ("42", r"\(42\)"), ("42", 42.0), ("42", ["42"]), ("0", 0), ("0.0000001", 1e-7),
    (r"\boxed{10^{22}}", 1e22), ("It costs $1,234.", "Add 3 and 4.\n#### 1,234"),
    ("1234", "1,234"), ("1 234", 1234), (r"\boxed{1,234}", 1234), (r"\boxed{\$1,234}", 1234), ("1200", "$1,200"),
    (r"\boxed{1{,}234}", 1234), ("**42**", 42), ("Total:42", 42), ("答案是42。", 42), ("−7", -7),
    (r"\boxed{\sqrt{8}}", r"2\sqrt{2}"), (r"So it is 2\sqrt{2}.", r"\sqrt{8}"),
    (r"\boxed{1 + x^2}", "x^2+1"), ("x^2+1", "$1+x^2$"), (r"\boxed{yx + 1}", "xy + 1"),
    (r"\boxed{(1, 2)}", "(1,2)"), (r"\boxed{2}, \boxed{1}", "1, 2"), ("x = 5", 5), ("50%", 0.5),
    (r"\boxed{\pi}", r"\pi"), (r"\boxed{3}", r"First $1+2$, so $\boxed{3}$."),
    ("7", "Three and four make 7. The answer is 7."), ("18", "18 dollars"), ("18 eggs", 18),
    (r"\boxed{5}", r"5\text{ cm}"), (r"\boxed{90^\circ}", 90), ("<answer>It is 42.</answer> 7", 42),
    (r"<answer>\boxed{42}</answer>", 42), ("#### Step 1\nThe sum is 42.", 42), ("#### 42\nNext is 7", 42),
    (r"\boxed{41}. No, wait: \boxed{42}", 42), (r"\boxed{42} or \boxed{42}", 42),
    (r"<think>\boxed{41}</think>42", 42), ("On day 3, 42", 42), ("3 + 4 = 7.", 7),
    ("From 1, 2, 3 we get 6.", 6), ("It has 3 bags of $2 and 4 of $5, so 26", 26),
    ("oslo.", "Oslo"), (r"\boxed{\text{Oslo}}", "Oslo"), ("The answer is **Oslo**.", "Oslo"),
    ("Yes", "yes"), ("true", True), ("new  york", "New York"), ("北京", "北京"), ("no", "No"),
    ("b", "B"), (r"\boxed{(B)}", "B"), ("Answer: B", "(B)"), (r"\boxed{E}", r"\text{(E)}"),
    ("apollo 11", "Apollo 11"), ("2024-01-05", "2024-01-05"), ("h2o", "H2O"), ("C++", "c++"),
    (r"\boxed{4.5 \times 10^{33}}", "4.5e33"), (r"\boxed{4.5e33}", r"$4.5 \cdot 10^{33}$"),
    (r"\boxed{45 \times 10^{-25}}", r"So \boxed{4.5e-24}."), ("It is 3E+8.", 300000000),
    (r"\boxed{10^{-5}}", "1e-5"), (r"\boxed{3 \times 10^8 \text{ m/s}}", "3e8"),
    (r"\boxed{2e-1}", "$-1 + 2 e$"), (r"\boxed{2e-1}", 0.2), (r"\boxed{-1+2e}", "$2e-1$"),
    (r"\boxed{9}", "9 (apples)"), ("He has 9 apples.", "9 (apples)"), ("2", "2 (cut-outs of trees)"),
    (r"\boxed{0.5}", "1/2 (cup)"), ("5", "5 (m)"), ("5", "5 m"), (r"\boxed{9 (apples)}", 9),
    (r"\boxed{1\,000}", "1,000"), (r"\boxed{1,\!000}", 1000), ("It is 1\u202f000.", r"1\,000"),
    (r"\boxed{5 million}", 5000000), (r"\boxed{\$1.5\text{ billion}}", "1,500,000,000"),
    ("5000000", "5 million"), ("5", "5 (million)"), ("5 million", "5 (million)"),
    ("The answer is 18, not 17.", 18), ("The answer is not 17. It is 18.", 18),
    (r"\boxed{18}, not \boxed{17}", 18), (r"She needs at least \boxed{5}.", 5),
    ("She needs at least 5 buses.", 5), ("It is negative 5.", -5), (r"\boxed{t \cdot 4}", "4t"),
    ("The answer is 4t.", "$4 t$"), (r"\boxed{4\text{ m}}", 4), (r"\boxed{4cm}", 4), ("2", "['2']"),
    (r"\boxed{6, -6}", "$x=-6$ or $x=6$"), ("57", "57 ( science books)"),
    (r"\boxed{m_{\max}=n^{2}-1}", r"$m_{\max }=n^{2}-1$"), ("13", r"The answer is $\mathbf{1 3}$."),
]  # fmt: skip
WRONG = [
    (r"\boxed{\frac{1}{2}}", 2), (r"\boxed{\sqrt{2}}", "2"), (r"It is \sqrt{2}", 2), ("1/2", 2),
    (r"It is 2\sqrt{3}", 2), (r"\boxed{x^2}", 2), ("It is x^2", 2), ("-7", 7), ("17", 7), ("", 0),
    ("none", 0), ("0", 1e-7), ("7 + 4 = 11", 7), ("234", "#### 1,234"), ("1", "1,234"),
    (r"\boxed{2}", r"2\sqrt{2}"), (r"\boxed{1}", "x+1"), (r"\boxed{(2, 1)}", "(1,2)"),
    (r"\boxed{41} or \boxed{42}", 42), (r"$\boxed{41}$, $\boxed{42}$", 42), (r"\boxed{41, 42}", 42),
    (r"\boxed{41 \text{ or } 42}", 42), ("41 or 42", 42), ("The answer is 41 or 42.", 41),
    ("The answer is 41, 42", 41), ("It is 41, or maybe 42", 42), ("40, 41, 42", 42), ("40 41 42", 42),
    ("40 41 42", 123), ("It may be $41$ or $42$.", 42), ("<answer>41</answer><answer>42</answer>", 42),
    (r"\boxed{A} or \boxed{B}", "B"), ("A or B", "B"), ("The answer is A or B", "A"),
    ("<think>It is 42", 42), (r"<think>\boxed{42}", 42), ("<think>42</think>", 42),
    (r"\boxed{42", 42), ("silent", "listen"), (r"\boxed{on}", "no"), ("not Oslo", "Oslo"),
    (r"\boxed{silent}", r"\boxed{listen}"), ("11", "Apollo 11"), ("2024-05-01", "2024-01-05"),
    ("1:10", "3:30"), ("2", "H2O"), ("HO2", "H2O"), (r"\boxed{\Delta}", r"\gamma"),
    (r"\boxed{4.5}", "4.5e33"), (r"\boxed{4.6 \times 10^{33}}", "4.5e33"), ("0", "4.5e-24"),
    (r"\boxed{1.4 \times 10^{-7}}", "1e-7"), ("1e-9", 0), ("8", "9 (apples)"), (r"\boxed{1\,000}", 1),
    ("The answer is not 18.", 18), ("It isn't $18$.", 18), ("It cannot be **18**", 18),
    ("18 is not the answer.", 18), (r"It is not $\boxed{18}$.", 18), (r"\boxed{\text{not } 18}", 18),
    (r"\boxed{18} is wrong.", 18), ("The answer is 18, not 17.", 17), ("It is more than 18.", 18),
    (r"\boxed{x \neq 18}", 18), (r"\boxed{5 million}", 5), (r"\boxed{5\text{ million}}", 5),
    ("The answer is $5 billion.", 5), ("5", "5 million"), ("5 (million)", 5), ("negative 5", 5),
    (r"\boxed{4t}", 4), (r"\boxed{4 t}", 4), ("The answer is 4t.", 4), ("It is $4t$.", 4),
    (r"\boxed{4}", "$4 t$"), (r"\boxed{4t}", "4s"), (r"\boxed{4ab}", 4), (r"\boxed{4t\text{ cm}}", 4),
    (r"\boxed{\frac{1}{2} h}", 0.5), (r"\boxed{9 (x)}", 9),
]  # fmt: skip


def reward(completion, true):
    function = built_in_rewards.build("answer", None, ["answer"], 10)
    return function(completions=[completion], answer=[true])[0]


def test_right_answers_get_1():
    assert [case for case in RIGHT if reward(*case) != 1] == []


def test_wrong_hedged_and_unfinished_answers_get_0():
    assert [case for case in WRONG if reward(*case) != 0] == []


@pytest.mark.parametrize("true", [None, "", " ", [], float("nan")])
def test_it_does_not_apply_without_a_true_answer(true):
    assert reward("7", true) is None


@pytest.mark.integration
def test_boxed_answers_are_graded_as_trl_grades_them():
    rng = random.Random(0)
    forms = [r"\frac{A}{B}", r"\sqrt{A}", "A", "-A", "A.5", r"A\pi", "x^A + B", "(A, B)", "[A, B)"]

    def expression():
        form = rng.choice(forms)
        return form.replace("A", rng.choice("14")).replace("B", rng.choice("12"))

    trues = [expression() for _ in range(60)]
    texts = [rf"So we get $\boxed{{{rng.choice([true, expression()])}}}$." for true in trues]
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    expected = accuracy_reward(completions, [f"${true}$" for true in trues])
    assert set(expected) == {0, 1}
    assert list(map(reward, completions, trues)) == expected


@pytest.mark.integration
def test_an_answer_that_cannot_be_worked_out_gets_0_in_any_thread(monkeypatch):
    with ThreadPoolExecutor(1) as thread:
        with monkeypatch.context() as patch:
            patch.setattr(built_in_rewards, "SECONDS_FOR_AN_ANSWER", 0.3)
            assert thread.submit(reward, r"\boxed{9^{9^{9^9}}}", 2).result() == 0
        assert thread.submit(reward, "1/2", 0.5).result() == 1
