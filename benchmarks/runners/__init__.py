"""One script per library: `python -m benchmarks.runners.NAME JOB FOLDER`.

Each runs in its library's own interpreter, trains as the `Job` says, and tells a `Recorder` of
its progress until that asks it to stop. Nothing is timed or scored here.
"""
