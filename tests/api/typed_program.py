"""What a user might write. It is only type-checked."""

from datetime import timedelta
from pathlib import Path
from typing import assert_type

import mulligan
from mulligan.integrations.flyte import climb, recoverable

POLICY: mulligan.Policy = {"transient": {"retries": 3}, "backoff": timedelta(seconds=1), "only": ["transient"]}
RULES: list[mulligan.Rule] = [{"exception": (KeyError, OSError), "cause": mulligan.Cause.NODE}]


@mulligan.retry
def plain(x: int) -> str:
    return str(x)


@mulligan.retry(POLICY, rules=[{"when": lambda error: error.errno == 5, "cause": "node"}])
async def asynchronous(x: int) -> bytes:
    return bytes(x)


class Client:
    @mulligan.retry(3)
    def get(self, key: str) -> int:
        return len(key)

    @classmethod
    @recoverable(error=1)
    def make(cls) -> "Client":
        return cls()


class Training(mulligan.Job):
    zone: str
    command: str = "true"

    def execute(self) -> int:
        return self.attempt.number

    def on_give_up(self, failure: Exception) -> None:
        print(self.script, failure)


async def main() -> None:
    assert_type(plain(1), str)
    assert_type(await asynchronous(1), bytes)
    assert_type(await climb(asynchronous, name="a", ladder=["spot"])(1), bytes)
    assert_type(Client.make().get("a"), int)
    async for attempt in mulligan.attempts(POLICY, ladder=[{"pool": "spot", "tries": 3}, "regular"], rules=RULES):
        with attempt, mulligan.no_waits():
            assert_type(attempt.resources.memory, int | None)
    assert_type(Training.from_flags(tries=3), Training)
    Training(name="a", zone="z", tries="unlimited", bundle=Path("src")).run()
    log = mulligan.run("jobs.yaml").jobs["a"].attempts[0].log
    assert_type(mulligan.diagnose(log).cause, mulligan.Cause)

    plain("1")  # type: ignore[arg-type]
    mulligan.retry(transeint=3)  # type: ignore[call-overload]
    mulligan.retry(backoff=5)  # type: ignore[call-overload]
    Training(name="a")  # type: ignore[call-arg]
    print(mulligan.absent)  # type: ignore[attr-defined]


def scale(rate: float, *, steps: int = 1) -> float:
    return rate * steps


def sweep() -> None:
    with mulligan.Executor(4, name="sweep", resources={"memory": "4G"}, retry=2) as pool:
        assert_type(pool.submit(scale, 0.1, steps=2).result(), float)
        assert_type(list(pool.map(scale, [0.1, 0.2])), list[float])
        assert_type(pool.submit_command(["./plot.sh"], outputs="plot.png").result(), mulligan.JobResult)
        pool.submit(scale, "fast")  # type: ignore[arg-type]
    mulligan.Executor(resorces={})  # type: ignore[call-arg]
