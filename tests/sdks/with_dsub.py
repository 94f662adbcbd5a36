"""The launcher example, through dsub's real parser, wait loop and exceptions. Only the provider is played."""

import runpy
from pathlib import Path

import pytest
from dsub.lib import dsub_errors
from dsub.providers import google_batch, provider_base, stub
from google.cloud import batch_v1

EXAMPLE = Path(__file__).parents[2] / "examples/python/dsub_launcher.py"
STOPPED = "Error in job a - code 10: 14: VM ggp-1 stopped unexpectedly."
SHUT_DOWN = "Error in job a - code 10: 13: VM ggp-2 shut down unexpectedly."


class Provider(stub.StubJobProvider):
    status_message = ""

    def __init__(self):
        super().__init__()
        self.failures, self.preemptible, self.waits = [], [], []

    def prepare_job_metadata(self, script, job_name, user_id):
        return {"job-id": "a", "job-name": "a", "user-id": user_id}

    def submit_job(self, job, skip_if_output_present):
        self.preemptible.append(job.task_descriptors[0].task_resources.preemptible)
        self.end(job.job_metadata["job-id"], self.failures.pop(0) if self.failures else None)
        return {"job-id": job.job_metadata["job-id"], "user-id": "me", "task-id": []}

    def end(self, job, message):
        status = "FAILURE" if message else "SUCCESS"
        self.set_operations([{"job-id": job, "task-id": None, "status": (status, ""), "error-message": message}])


@pytest.fixture
def provider(monkeypatch):
    provider = Provider()
    monkeypatch.setattr(provider_base, "get_provider", lambda *_, **__: provider)
    monkeypatch.setattr(provider_base, "get_provider_name", lambda _: "google-batch")
    monkeypatch.setattr("time.sleep", provider.waits.append)
    return provider


@pytest.fixture
def launch(provider, monkeypatch):
    def launch(failures, *more, worker=0):
        provider.failures = failures
        flags = ["--provider=google-batch", "--project=none", "--logging=gs://none/logs", "--command=true", *more]
        monkeypatch.setattr("sys.argv", ["launcher", str(worker), *flags])
        runpy.run_path(str(EXAMPLE))

    return launch


def test_three_preemptible_tries_then_regular_ones(launch, provider):
    launch([STOPPED, SHUT_DOWN, STOPPED, SHUT_DOWN])
    assert provider.preemptible == [True, True, True, False, False]


@pytest.mark.parametrize(("code", "attempts"), [(50001, 5), (50002, 5), (1, 1), (50005, 1)])
def test_google_batch_is_made_to_give_its_reason(launch, provider, monkeypatch, code, attempts):
    event = f"Job state is set from RUNNING to FAILED. Job failed due to task failure, with exit code {code}."
    job = batch_v1.Job(status={"state": "FAILED", "status_events": [{"description": event}]})
    monkeypatch.setattr(google_batch.GoogleBatchOperation, "_try_op_to_job_descriptor", lambda _: None)
    tasks, real = [google_batch.GoogleBatchOperation(job)], google_batch.GoogleBatchJobProvider
    provider.get_tasks_completion_messages = lambda _: real.get_tasks_completion_messages(provider, tasks)
    with pytest.raises(dsub_errors.JobExecutionError, match=f"after {attempts} attempt"):
        launch(["failed"] * 9)


def test_the_workers_are_staggered(launch, provider):
    for worker in range(3):
        launch([], worker=worker)
    assert provider.waits == [0, 10, 20]


def test_it_gives_up_with_dsubs_own_exception(launch):
    with pytest.raises(dsub_errors.JobExecutionError, match="gave up on worker 0 after 5 attempts") as raised:
        launch([STOPPED] * 9)
    assert raised.value.error_list == [[STOPPED]]


@pytest.mark.parametrize("message", ["code 10: 11: Docker run failed", "Connection reset by peer", "It was preempted"])
def test_nothing_else_is_retried(launch, provider, message):
    with pytest.raises(dsub_errors.JobExecutionError, match=message):
        launch([message])
    assert provider.preemptible == [True]


def test_nor_is_a_predecessor_that_was_stopped(launch, provider):
    provider.end("before", STOPPED)
    with pytest.raises(dsub_errors.PredecessorJobFailureError, match="after 1 attempt"):
        launch([], "--after=before")
