"""Runs the fault simulation over a range of seeds, or replays one seed step by step.

python benchmarks/fault_simulation.py --seeds 0:20000
python benchmarks/fault_simulation.py --replay 1234
python benchmarks/fault_simulation.py --every-step
python benchmarks/fault_simulation.py --provider vast,runpod
"""

import argparse
import gc
import sys
import time
from collections import Counter
from collections.abc import Iterable
from pprint import pprint

import harness  # noqa: F401
from support.simulation import group_scenario, shards
from support.simulation.accounts import EMULATORS
from support.simulation.scenario import Outcome, Scenario, at_every_step, endpoint_from_seed, from_seed, play


def play_any(scenario: Scenario) -> Outcome:
    if isinstance(scenario, shards.ShardScenario):
        return shards.play(scenario)
    return (group_scenario.play if isinstance(scenario, group_scenario.GroupScenario) else play)(scenario)


def replay(scenario: Scenario) -> int:
    pprint(scenario, width=160)
    outcome = play_any(scenario)
    for second, text in outcome.trace:
        print(f"{second:9.2f}  {text}")
    if outcome.job is not None:
        print(f"{outcome.job.status} ({outcome.job.reason}): {outcome.job.message}")
    for invariant, detail in outcome.violations:
        print(f"BROKEN {invariant}: {detail}")
    return bool(outcome.violations)


def survey(scenarios: Iterable[tuple[str, Scenario]]) -> int:
    endings, exceptions, failed, ran = Counter[str](), Counter[str](), 0, 0
    try:
        for name, scenario in scenarios:
            outcome = play_any(scenario)
            ran += 1
            if ran == 1:
                # The search for garbage would otherwise take a fifth of the time.
                gc.freeze()
                gc.set_threshold(50_000)
            endings[outcome.job.reason or outcome.job.status if outcome.job else "none"] += 1
            exceptions.update(outcome.exceptions)
            if outcome.violations:
                failed += 1
                print(f"{name}: {': '.join(outcome.violations[0])}", flush=True)
            if ran % 1000 == 0:
                print(f"{ran} runs so far, {failed} failed", file=sys.stderr, flush=True)
    except KeyboardInterrupt:
        print("Interrupted.")
    print(f"{ran} runs: {failed} broke an invariant. {time.process_time():.0f} s of CPU.")
    for title, counts in (("Endings", endings), ("Runs with a stated exception", exceptions)):
        print(f"{title}:", *(f"\n{count:7}  {name}" for name, count in counts.most_common()))
    return bool(failed)


def seed_range(text: str) -> range:
    first, _, last = text.rpartition(":")
    return range(int(first or 0), int(last))


def provider_list(text: str) -> str:
    if unknown := set(text.split(",")) - set(EMULATORS):
        raise argparse.ArgumentTypeError(
            f"{unknown.pop()!r} has no emulator. Choose {' or '.join(EMULATORS)}"
        )
    return text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=seed_range, default=range(300), metavar="FROM:UNTIL")
    parser.add_argument("--replay", type=int, metavar="SEED")
    parser.add_argument("--endpoints", action="store_true", help="the job of each seed is an endpoint")
    parser.add_argument("--groups", action="store_true", help="the job of each seed is a group")
    parser.add_argument("--shards", action="store_true", help="the job of each seed is a sharded batch")
    parser.add_argument("--every-step", action="store_true", help="stop the controller at each await in turn")
    parser.add_argument(
        "--provider", type=provider_list, default="runpod", metavar="NAME[,NAME]", help=" or ".join(EMULATORS)
    )
    options = parser.parse_args()
    draw = endpoint_from_seed if options.endpoints else from_seed
    if options.groups:
        draw = group_scenario.from_seed
    if options.shards:
        draw = shards.from_seed
    if options.replay is not None:
        sys.exit(replay(draw(options.replay, options.provider)))
    if options.every_step:
        scenarios = at_every_step(options.provider)
        sys.exit(survey((f"{each.incidents[0]}, bucket={each.bucket}", each) for each in scenarios))
    sys.exit(survey((f"seed {seed}", draw(seed, options.provider)) for seed in options.seeds))
