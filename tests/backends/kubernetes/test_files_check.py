"""What `mulligan check` refuses of a pod's inputs, outputs and checkpoints, and what it allows."""

import json

import pytest

CLAIM = {"volumes": {"/data": "shared"}}
LOST = "would be deleted with its pod"
FORGETFUL = CLAIM | {"checkpoints": "/data/saved", "keep_checkpoints": False}
ROWS_OF_ONE_KIND = [{"name": "x", "kind": "k"}, {"name": "y", "kind": "k"}]


def patched(source, **container):
    main = {"name": "main", "volumeMounts": [{"name": "v", "mountPath": "/data"}], **container}
    return {"patch": {"spec": {"volumes": [{"name": "v", **source}], "containers": [main]}}}


def write(project, job, pool):
    project.jobs({"a": {"run": "true", "image": "i", **job}}, pools={"k": {"backend": "kubernetes", **pool}})


def pod_of(project, job, pool):
    write(project, job, pool)
    [sent] = json.loads(project("check", "jobs.yaml", "--json", "--show-requests").stdout)["requests"]
    return sent["request"]["spec"]["template"]["spec"]


@pytest.mark.parametrize(
    ("job", "pool", "words"),
    [
        ({"outputs": ["out/model.pt"]}, {}, LOST),
        ({"outputs": ["/database/a"]}, CLAIM, LOST),
        ({"outputs": ["/data/../a"]}, CLAIM, LOST),
        ({"outputs": {"A": "/tmp/a"}}, CLAIM, LOST),
        ({"outputs": ["{item}"], "each": ["/data/a", "/tmp/b"]}, CLAIM, f'"/tmp/b" {LOST}'),
        ({"outputs": ["/data/tmp/a"], "kubernetes": {"volumes": {"/data/tmp": {"scratch": True}}}}, CLAIM, LOST),
        ({"outputs": ["/data/a"]}, patched({"emptyDir": {}}), LOST),
        ({"outputs": ["a"]}, patched({"nfs": {}}, workingDir="/app"), LOST),
        ({"outputs": ["a"], "kubernetes": {"ephemeral_outputs": False}}, {"ephemeral_outputs": True}, LOST),
        ({"run": 'train > "$MULLIGAN_CHECKPOINT/model.pt"'}, CLAIM, "Give the pool `checkpoints`"),
        ({"run": ["train", "{mulligan.checkpoint}"]}, CLAIM, "Give the pool `checkpoints`"),
        ({}, CLAIM | {"checkpoints": "/saved"}, "Mount a claim at /saved"),
        ({"outputs": ["{mulligan.checkpoint}/m"]}, FORGETFUL, "deleted with its checkpoint"),
        ({"outputs": {"M": "{mulligan.checkpoint}/m"}}, FORGETFUL, "deleted with its checkpoint"),
        ({"outputs": ["$MULLIGAN_CHECKPOINT/m"]}, FORGETFUL, "MULLIGAN_CHECKPOINT"),
        ({"outputs": ["m"], "workdir": "{mulligan.checkpoint}"}, FORGETFUL, "deleted with its checkpoint"),
        ({}, CLAIM | {"checkpoints": "saved"}, "absolute path"),
        ({"outputs": ["s3://b/a"], "each": ["x", "y"]}, {}, 'is also an output of "a/x"'),
        ({"outputs": ["/data/{kind}"], "each": ROWS_OF_ONE_KIND}, CLAIM, 'is also an output of "a/x"'),
        ({"inputs": ["reads/a.fq"]}, CLAIM, "a pod cannot see your files"),
        ({"inputs": ["az://b/a"]}, {}, "Use an s3:// or gs:// URL"),
        ({"inputs": ["s3://b"]}, {}, "names no object"),
        ({"inputs": ["s3://b/a//c"]}, {}, "an empty part"),
        ({"inputs": ["s3://b/a?X-Amz-Signature=s3cret"]}, {}, "has a query"),
        ({"outputs": ["https://127.0.0.1/a"]}, {}, "only fetch single files"),
    ],
)
def test_what_a_pod_would_lose_or_cannot_copy_is_refused(project, job, pool, words):
    write(project, job, pool)
    message = project("check", "jobs.yaml", expect=2).stderr
    assert message.startswith("jobs.yaml:")
    assert words in message
    assert "s3cret" not in message


@pytest.mark.parametrize(
    ("job", "pool"),
    [
        ({"outputs": ["/data/a", "relative"]}, CLAIM),
        ({"outputs": ["a"]}, patched({"nfs": {}}, workingDir="/data/work")),
        ({"outputs": ["a"]}, {"ephemeral_outputs": True}),
        ({"outputs": ["{mulligan.checkpoint}/a"]}, CLAIM | {"checkpoints": "/data/saved"}),
        ({"run": 'cd "${MULLIGAN_CHECKPOINT:-/tmp}"'}, {}),
        ({"inputs": ["/in/the/image"], "outputs": {"A": "/data/a"}}, CLAIM),
    ],
)
def test_what_may_last_is_allowed_and_needs_no_other_image(project, job, pool):
    assert "initContainers" not in pod_of(project, job, pool)


@pytest.mark.parametrize(
    ("second", "status"),
    [
        ({"outputs": {"OTHER": "s3://b/a"}}, 2),
        ({"outputs": ["a"], "workdir": "/data/out"}, 2),
        ({"outputs": ["/mnt/a"], "kubernetes": {"volumes": {"/mnt": {"claim": "shared", "sub_path": "out"}}}}, 2),
        ({"outputs": ["/data/out/a"], "kubernetes": {"volumes": {"/data": "another"}}}, 0),
        ({"outputs": ["/data/out/a"], "pool": "far"}, 0),
    ],
)
def test_two_jobs_may_not_name_one_file(project, second, status):
    pool = {"backend": "kubernetes", **CLAIM}
    jobs = {"first": {"outputs": ["s3://b/a", "/data/out/a"]}, "second": second}
    pools = {"near": pool, "far": pool | {"namespace": "far"}}
    project.jobs(jobs, pools=pools, defaults={"run": "true", "image": "i", "pool": "near"})
    message = project("check", "jobs.yaml", expect=status).stderr
    assert ('is also an output of "first"' in message) == bool(status)


@pytest.mark.slow
def test_rows_may_share_an_output_where_none_would_replace_anothers(project):
    jobs = {
        "many": {"outputs": {"A": "s3://b/all/", "B": "/data/*.vcf", "C": "s3://b/{mulligan.job}"}},
        "private": {"outputs": ["/tmp/a"], "kubernetes": {"ephemeral_outputs": True}},
        "meant": {"outputs": ["s3://b/a"], "keep_outputs": True},
    }
    rows = {name: {"run": "true", "image": "i", "each": ["x", "y"], **job} for name, job in jobs.items()}
    project.jobs(rows, pools={"k": {"backend": "kubernetes", **CLAIM}})
    project("check", "jobs.yaml")


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"script": "train.sh", "run": None}, "train.sh uses $MULLIGAN_CHECKPOINT"),
        ({"run": ["true"], "stall": "1m", "kubernetes": {"wrapper": False}}, "without the wrapper"),
    ],
)
def test_what_only_the_request_shows_is_pointed_out(project, job, words):
    project.write("train.sh", 'touch "$MULLIGAN_CHECKPOINT/a"')
    write(project, job, {})
    assert words in project("check", "jobs.yaml", expect=2).stderr


@pytest.mark.slow
def test_the_pool_can_change_where_rclone_comes_from(project):
    own = {"name": "mulligan-rclone", "imagePullPolicy": "Always"}
    pool = {"staging_image": "mirror/rclone:1", "patch": {"spec": {"initContainers": [own]}}}
    job = {"inputs": ["gs://b/a"], "resources": {"memory": "1G", "gpus": 1}}
    [container] = pod_of(project, job, pool)["initContainers"]
    assert (container["image"], container["imagePullPolicy"]) == ("mirror/rclone:1", "Always")
    assert container["resources"]["limits"] == {"memory": "1024Mi"}
