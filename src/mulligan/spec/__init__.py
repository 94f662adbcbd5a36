"""Reading what the user asked for (a jobs file, a table, an sbatch script or flags) as a plan.

Every kind of source is first turned into the `YamlNode`s of a jobs file, in `jobs_file`. `job_keys` reads one job's
keys, `job_reader` makes jobs of them, and `plans` puts those together.
"""
