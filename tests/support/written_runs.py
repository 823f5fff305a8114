"""Run folders that the trainer's own code writes from made-up groups, with no model."""

import json
import re
from array import array
from types import SimpleNamespace

from vigor_proto import Group, Rollout, Span, Summary, Turn
from vigor_trainer.config import Config
from vigor_trainer.loop.metrics import batch_metrics, history_line
from vigor_trainer.loop.results import StepResults
from vigor_trainer.sample_log.keeper import SampleKeeper
from vigor_trainer.store.changes import stored_form
from vigor_trainer.store.folder import RunFolder, RunRecord

TOKENIZER = SimpleNamespace(decode=lambda ids: "".join(map(chr, ids)))
"""A token is a character."""


def chat(question):
    return (
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
        f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    )


def rollout(index, text, correct, **fields):
    reward = float(correct)
    span = Span(array("i", [1] * 3), array("f", [-0.5] * 3), 0)
    usual = {"spans": [span], "finish_reason": "stop", "round": 1, "advantage": reward - 0.5}
    usual |= {"reward": reward, "rewards": {"correct": reward}, "correct": correct}
    return Rollout(**usual | {"index": index, "text": text} | fields)


def episode(turns):
    """From each turn's parent, context and reply."""
    spans = [
        Span(array("i", map(ord, text)), array("f", [0] * len(text)), version)
        for _, context, reply in turns
        for text, version in ((context, None), (reply, 0))
    ]
    outline = [
        Turn(parent=p, context_tokens=len(context), sampled_tokens=len(reply), finish_reason="stop")
        for p, context, reply in turns
    ]
    return rollout(0, turns[-1][2], True, spans=spans, turns=outline, end="done")


def group(name, prompt, rollouts):
    ids = list(map(ord, prompt))
    return Group(seq=0, prompt_id=name, prompt_token_ids=ids, outcome="kept", rollouts=rollouts)


def sums(row, answers):
    """The group of `row + row`, whose rollouts give these answers. None is one that is cut off."""

    def one(index, answer):
        if answer is None:
            return rollout(index, "Let me think", False, finish_reason="length", answered=False)
        found = {"answered": True, "found_answer": str(answer), "detail": f"answer: {answer}"}
        return rollout(index, f"It is {answer}.", answer == 2 * row, **found)

    rollouts = [one(index, answer) for index, answer in enumerate(answers)]
    return group(f"row-{row}", chat(f"What is {row} + {row}?"), rollouts), str(2 * row)


class WrittenRun:
    def __init__(self, path, samples=4, **sections):
        given = {"model": {"name": "some/model"}, "data": {"train": "train.jsonl"}}
        self.config = Config.model_validate(given | {"run": {"dir": path}} | sections)
        self.folder, self.step = RunFolder(path), 0
        path.mkdir(parents=True)
        self.record = RunRecord(config=stored_form(self.config), data_fingerprint="")
        self.folder.save(self.record)
        self.keeper = SampleKeeper(self.folder, TOKENIZER, samples)

    def add_step(self, groups_and_golds, source_of=lambda name: "train", **metrics):
        """Returns its line of metrics."""
        self.step += 1
        names = [each.prompt_id for each, _ in groups_and_golds]
        results = StepResults(names)
        self.keeper.begin(self.step, names)
        for each, gold in reversed(groups_and_golds):
            results.add(each)
            self.keeper.add(each, gold, source_of(each.prompt_id))
        summary = Summary(status="completed", groups=len(names), rollouts=0)
        line = batch_metrics(self.step, results, summary, self.config, source_of)
        line |= {"staleness": 0, "step_s": 2.0, "time": {"generate": 1.5, "train": 0.5}} | metrics
        self.folder.history.append([history_line(self.step, results)])
        self.keeper.write()
        self.folder.metrics.append([line])
        return line

    def finish(self):
        self.folder.save(self.record.model_copy(update={"finished_step": self.step}))


def page_data(path):
    """What a page's scripts are given."""
    found = re.search(r'id="data">(.*?)</script>', path.read_text(), re.S)
    return json.loads(found[1])


def shown_run(folder):
    """The data of the one run in a run folder's report."""
    [run] = page_data(folder.report)["runs"]
    return run
