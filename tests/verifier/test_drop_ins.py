import json

import pytest

from vigor_verifier.drop_ins import response_in

PROMPT = "<|im_start|>user\nFor 3 + 4, write Answer: 7\nWhat is 2 + 5?<|im_end|>\nassistant\n"
CODE = {"type": "code", "tests": {"style": "assert", "cases": ["assert f() == 1"]}}


@pytest.mark.parametrize(
    "seen", [PROMPT, "<s>" + PROMPT, PROMPT[20:], "<s>" + PROMPT[-30:], PROMPT[-12:], ""]
)
def test_the_prompt_is_removed_however_it_was_cut(seen):
    assert response_in(seen + "I say 8", PROMPT).strip() == "I say 8"


def test_openrlhf(verifier):
    responses = ["Answer: 7<|im_end|>", "I do not know<|im_end|>", "def f(): return 1</s>", "7"]
    body = {
        "query": [PROMPT[5:] + response for response in responses],
        "prompts": [PROMPT] * 4,
        "labels": [7, "7", json.dumps(CODE), ""],
    }
    assert verifier.http.post("/get_reward", json=body).json() == {
        "rewards": [1, 0, 1, 0],
        "scores": [1, 0, 1, 0],
        "extra_logs": {"invalid_task": [0, 0, 0, 1]},
    }
    assert verifier.http.post("/get_reward", json=body | {"labels": [7]}).status_code == 422


def test_slime(verifier):
    def reward(response, label, query=""):
        body = {"prompt": [{"role": "user", "content": "?"}], "response": response, "label": label}
        return verifier.http.post("/slime/reward" + query, json=body)

    right = reward("#### 0.5<|im_end|>", "\\frac12")
    assert (right.text, right.headers["content-type"]) == ("1.0", "application/json")
    assert reward("#### 0.5", "\\frac12", "?format=boxed").json() == 0
    assert reward("def f(): return 2", CODE).json() == 0
    assert reward("1", None).status_code == 422
    assert "label.code.tests" in reward("1", {"type": "code"}).json()["detail"]
    failing = {"type": "custom", "name": "as_told", "data": "raise"}
    assert reward("1", failing).status_code == 503


def test_special_tokens_go_and_text_that_resembles_them_stays(verifier):
    def reward(response, label):
        return verifier.http.post(
            "/slime/reward", json={"response": response, "label": label}
        ).json()

    program = 'def f(): return len("<pad>") - 4<|im_end|>\n<｜end▁of▁sentence｜><pad></s>'
    assert reward(program, CODE) == 1
    assert reward(r"\boxed{0<|a|, |b|>1}", "0<|a|, |b|>1") == 1
    item = {"task": {"type": "math", "answer": "5"}, "completions": ["#### 5<|im_end|>\nBye"]}
    assert verifier.rewards(item) == [1]
