"""Auditing Slurm's history: what failed and why, what that cost, and what to ask for. Nothing here writes anything.

auditor      puts the steps below together, and bounds how much is read
workloads    groups jobs that do the same kind of work, and links each to its resubmissions
logs         finds an attempt's log, and makes sure that it is that attempt's
causes       diagnoses a failed attempt
totals       adds up what was reserved, lost and left idle
sizes        turns the policy's advice into #SBATCH lines
documents    writes the result as JSON
"""
