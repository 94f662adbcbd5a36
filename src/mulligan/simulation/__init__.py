"""Comparing retry policies on a virtual clock, before anything is paid for.

    workload     what each task needs and what will go wrong, and the Simulator that decides how each attempt ends
    scenarios    workloads that are made up
    replay       workloads that are read from a Nextflow trace or a past run
    cluster      a backend and a clock that put the Simulator under the real engine
    comparison   models of other tools' policies, which meet the same luck, and the figures for each policy
    workers      processes that play several policies at once

A task is a job as the simulation knows it, with the true needs and faults that no policy is told.
"""
