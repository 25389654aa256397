"""Made-up runs, for the shapes of curve and the sizes that a real tiny run cannot give."""

import json

import numpy as np

from moerl.config.loading import dump_recipe, load_recipe
from moerl.runs import files
from moerl.runs.directory import RunDirectory

STEADY = {
    "reward/mean": 0.4,
    "reward/correctness": 0.4,
    "reward/extracted": 0.9,
    "reward/faults": 0.0,
    "reward/tied_groups": 0.4,
    "response/length": 200,
    "response/length_right": 180,
    "response/length_wrong": 220,
    "response/truncated": 0.03,
    "response/turns": 2,
    "response/malformed_calls": 0.05,
    "response/segments": 1.2,
    "response/limited": 0.1,
    "policy/entropy": 0.6,
    "policy/sampled_entropy": 0.5,
    "policy/clip_fraction": 0.1,
    "policy/drift_kl": 0.02,
    "optim/grad_norm": 0.5,
    "optim/skipped_updates": 0,
    "mismatch/kl": 1e-3,
    "mismatch/outliers": 1e-3,
    "mismatch/ess": 0.8,
    "mismatch/mean_ratio": 1.0,
    "router/flip_rate": 0.04,
    "router/update_flip_rate": 0.01,
    "router/load_entropy": 0.9,
    "router/cold_experts": 0.05,
    "time/collect": 6,
    "time/update": 3,
    "time/sync": 1,
}
EVALUATED = {"eval/test/accuracy": 0.4, "eval/test/extracted": 0.9}


def made_up_run(path, changes=None, onset=31, steps=60, settings=(), seed=0, end=None):
    """Noisy, steady metrics, some of which take other values, or functions of the step, from `onset` to `end`."""
    rng, run, rows = np.random.default_rng(seed), RunDirectory(path), []
    for step in range(steps + 1):
        row = (STEADY if step else {}) | (EVALUATED if step % 10 == 0 else {})
        if onset <= step <= (end or steps):
            row |= {key: value for key, value in (changes or {}).items() if key in row or not key.startswith("eval/")}
        row = {key: value(step) if callable(value) else value for key, value in row.items()}
        noise = {key: 0.01 if key.startswith(("eval/", "router/load")) else 0.05 for key in row}
        noisy = {key: value * rng.lognormal(0, noise[key]) for key, value in row.items() if value not in (None, 1)}
        rows.append({"step": step} | row | noisy)
    files.write_jsonl(run.metrics, rows)
    files.write_text(run.config, dump_recipe(load_recipe("granite-gsm8k", [f"run_dir={path}", *settings])))
    return run


def add_records(run, steps, response, groups=4, layers=2, experts=8):
    """Rollouts and router statistics. Every step shares the files of the first."""
    rows = [
        {"problem_id": f"train.jsonl:{group}", "group": group, "prompt": "</script><b>Sum</b>", "response": response}
        | {"answer": "7", "correctness": member % 2, "reward": member / 8, "advantage": member - 3.5, "finish": "stop"}
        | {"auxiliary": {"format": 0.25}, "response_ids": [1] * (len(response) // 4)}
        for group in range(groups)
        for member in range(8)
    ]
    files.write_jsonl(run.rollouts(1), rows)
    run.router_statistics(1).parent.mkdir()
    load = np.random.default_rng(0).lognormal(5, 1, (layers, experts)).astype(int)
    np.savez(run.router_statistics(1), load=load, load_entropy=np.ones(layers))
    for step in range(2, steps + 1):
        for path in (run.rollouts, run.router_statistics):
            path(step).hardlink_to(path(1))


def episode_rows(count=8, **fields):
    """Stored episodes of two problems. A field may be a function of the episode's number."""
    messages = [
        {"role": role, "content": text} for role, text in (("assistant", "f(1)"), ("tool", "2"), ("assistant", "7"))
    ]
    plain = {"prompt": "Sum", "response": "f(1)27", "response_ids": [1, 2, 3], "finish": "stop", "messages": messages}
    plain |= {"correctness": 0, "reward": 0, "advantage": 0, "turns": 2, "malformed_calls": 0, "limit": None}
    return [
        {"problem_id": f"a:{2 * number // count}", "group": 2 * number // count, "segments": 1, "other_segments": []}
        | plain
        | {key: value(number) if callable(value) else value for key, value in fields.items()}
        for number in range(count)
    ]


def long_episode(turns=40, tokens=30_000, planted="", seed=0):
    """The fields of a stored episode with reasoning and tool calls, at four characters a token.

    `planted` stands in the reasoning, the call and the tool's output of the last turn but three.
    """
    rng, messages = np.random.default_rng(seed), []
    vocabulary = np.array(["".join(rng.choice(list("etaoinshrdlu"), size)) for size in rng.integers(2, 9, 3000)])

    def prose(characters):
        return " ".join(vocabulary[rng.zipf(1.2, characters // 6 + 1) % len(vocabulary)])

    for turn in range(1, turns):
        extra, room = planted if turn == turns - 3 else "", 4 * tokens // (turns - 1)
        arguments = {"code": f"rows = load({turn})\nfor row in rows:\n    print(row.total){extra}", "timeout": 5}
        call = {"name": "run_python", "arguments": arguments}
        written = f"<think>\n{prose(room * 3 // 4)}{extra}\n</think>\nLet me look at table {turn}."
        messages += [
            {"role": "assistant", "content": f"{written}<tool_call>{json.dumps(call)}</tool_call>"}
            | {"text": f"Let me look at table {turn}.", "tool_calls": [{"type": "function", "function": call}]},
            {"role": "tool", "content": f"{prose(room // 3)}{extra}"},
        ]
    messages.append({"role": "assistant", "content": "The totals agree, so the answer is \\boxed{7}."})
    fields = {"messages": messages, "response": "".join(message["content"] for message in messages), "turns": turns}
    return fields | {"response_ids": rng.integers(150_000, size=tokens).tolist(), "response_mask": [1] * tokens}


def later(truncated):
    return lambda step: truncated if step > 40 else STEADY["response/truncated"]


WORSE = {"reward/correctness": 0.15, "eval/test/accuracy": 0.2}
NOTHING = {"reward/mean": 0, "reward/correctness": 0, "reward/tied_groups": 1, "optim/grad_norm": 0}
BONUS = ["entropy.bonus_target=2", "entropy.bonus_step=0.1"]
# The changed metrics, the step at which they change, and the recipe's settings.
SYMPTOMS = {
    "NaN gradient": ({"optim/grad_norm": None, "optim/skipped_updates": 4}, 31, []),
    "stale sampler weights": ({"mismatch/kl": 0.3}, 31, []),
    "misaligned routes": ({"router/flip_rate": 0.7, "mismatch/kl": 0.2}, 1, []),
    "initial mismatch": ({"mismatch/kl": 0.05}, 1, []),
    "growing mismatch": ({"mismatch/kl": 0.3, "mismatch/wrong_weights": 0}, 31, ["router.replay=none"]),
    "stale data": ({"mismatch/ess": 0.2, "mismatch/kl": 0.3}, 31, ["rollout.max_staleness=4"]),
    "cold start": (NOTHING, 1, []),
    "reward collapse": (NOTHING | {"eval/test/accuracy": 0}, 31, []),
    "tied groups": ({"reward/tied_groups": 0.97}, 31, []),
    "reward hacking": (WORSE | {"reward/mean": 0.9}, 31, []),
    "grading faults": ({"reward/faults": 0.04}, 31, []),
    "runaway length": ({"response/truncated": 0.5, "response/length": 400}, 31, []),
    "tight budget": ({"response/truncated": 0.4}, 1, []),
    "wrong answers lengthen": ({"response/length_wrong": 400}, 31, []),
    "length collapse": (WORSE | {"response/length": 20}, 31, []),
    "turn spike": ({"response/turns": 4}, 31, ["environment.name=python"]),
    "malformed calls": ({"response/malformed_calls": 0.8}, 31, ["environment.tools=[a.py:f]"]),
    "rewritten history": ({"response/turns": 6, "response/segments": 6}, 1, ["environment.agent=a.py:f"]),
    "episodes at their limits": ({"response/limited": 0.6}, 31, ["environment.name=python"]),
    "entropy collapse": ({"policy/sampled_entropy": 0.04, "reward/tied_groups": 0.97}, 31, []),
    "entropy explosion": (WORSE | {"policy/sampled_entropy": 4, "response/truncated": later(0.8)}, 31, BONUS),
    "gradient spike": ({"optim/grad_norm": lambda step: 50 if step == 31 else 0.5}, 31, []),
    "over-clipping": ({"policy/clip_fraction": 0.6}, 31, []),
    "gradient without advantage": (
        {"reward/tied_groups": lambda step: 1 if step % 3 == 1 else 0.4},
        31,
        ["router.freeze_after=null", "router.balance_coef=0.01"],
    ),
    "router collapse": ({"router/load_entropy": 0.5, "router/cold_experts": 0.5}, 31, ["router.freeze_after=null"]),
    "router shift": ({"router/update_flip_rate": 0.3}, 31, []),
    "policy drift": ({"eval/test/accuracy": 0.2, "policy/drift_kl": 0.9}, 31, []),
    "falling evaluation": ({"eval/test/accuracy": 0.2}, 31, []),
    "format errors in evaluation": ({"eval/test/extracted": 0.3}, 0, []),
}
