"""Submits many jobs at once to one controller, under 60 API calls a minute, in virtual time.

python benchmarks/many_jobs.py --jobs 200 --job-seconds 900
"""

import argparse
import sys

import harness  # noqa: F401
from support.simulation.crowd import run_crowd

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--job-seconds", type=float, default=900, help="how long each engine runs")
    parser.add_argument("--bucket", action="store_true", help="pods upload, and delete themselves when done")
    options = parser.parse_args()
    crowd = run_crowd(options.jobs, job_seconds=options.job_seconds, bucket=options.bucket)
    print(f"jobs:          {dict(crowd.endings)} in {crowd.seconds:.0f} virtual seconds")
    print(f"pods at once:  {crowd.most_at_once}")
    print(f"answered 429:  {crowd.throttled}")
    print(f"leaked:        {crowd.leaked}")
    print(f"calls:         {dict(crowd.calls)}")
    print(f"calls a job:   {crowd.calls_a_job:.2f}, besides the shared listing")
    print(f"longest wait from a job's end to its pod's deletion: {crowd.longest_idle:.1f} s")
    sys.exit(bool(crowd.throttled or crowd.leaked or crowd.violations or crowd.calls_a_job > 4))
