"""The benchmarks: what is measured, against whom, and how.

Machines drift, and the idle threads of one library steal cores from the next. So each side has a
process of its own, the idle ones are stopped, and the sides take turns over several rounds.
"""
