import asyncio
import json
import os

from tests.support.docs import blocks, examples
from vigor_cli.commands.serve import parse_settings


async def test_the_curl_examples_work_and_answer_as_shown(api):
    environment = os.environ | {"ALLOCATOR": str(api.base_url), "no_proxy": "127.0.0.1"}
    outputs = []
    for example in examples("docs/rest.md", "sh"):
        shell = await asyncio.create_subprocess_exec(
            "bash", "-eo", "pipefail", "-c", example, env=environment, stdout=-1
        )
        output, _ = await asyncio.wait_for(shell.communicate(), 120)
        assert shell.returncode == 0, example
        outputs.append(output.decode())

    _, streamed, _, _, _, planned = outputs
    shown_stream, shown_plan = (b.text for b in blocks("docs/rest.md") if b.language == "json")
    *_, group, summary = [line for line in streamed.splitlines() if "ping" not in line[:15]]
    shown_group, end = json.JSONDecoder().raw_decode(shown_stream)
    assert json.loads(group).keys() == shown_group.keys()
    assert json.loads(group)["rollouts"][0].keys() == shown_group["rollouts"][0].keys()
    varying = {"discarded_rollouts": 0, "engines_busy_s": 1.9}
    assert json.loads(summary) | varying == json.loads(shown_stream[end:])
    schemas = (await api.get("/openapi.json")).json()["components"]["schemas"]
    for name, line in {
        "Group": shown_group,
        "Rollout": shown_group["rollouts"][0],
        "Summary": json.loads(summary),
    }.items():
        assert schemas[name]["properties"].keys() == line.keys()
    assert json.loads(planned) == json.loads(shown_plan)
    [own], _ = await api.read("own")
    assert [r["reward"] for r in own["rollouts"]] == [
        -len(r["text"]) / 100 for r in own["rollouts"]
    ]


def test_the_manuals_three_services_find_each_other():
    [script] = examples("docs/operations.md", "sh")
    commands = [line.removesuffix("&").split()[2:] for line in script.splitlines()]
    engine, verifier, allocator = (parse_settings(name, flags) for name, *flags in commands)
    assert allocator.engine == [f"http://127.0.0.1:{engine.port}"]
    assert allocator.verifier == [f"http://127.0.0.1:{verifier.port}"]
