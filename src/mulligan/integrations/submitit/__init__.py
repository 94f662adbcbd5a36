"""submitit's executor "mulligan", which `submitit.AutoExecutor(folder, cluster="mulligan")` chooses.

submitit imports `plugin` and `worker` in every program that uses it, so those import the engine only when it is needed.
"""
