import sys

import psutil

from benchmarks.gpu import targets
from tests.gpu.check import summarise
from tests.gpu.supervisor import ALONE, FAILED, NOT_RUN, PASSED, SKIPPED, TIMED_OUT, Check, Result, supervise

HANG = "import subprocess, time; print(subprocess.Popen(['sleep', '60']).pid); time.sleep(60)"


def check(name, script, limit=60, **options):
    return Check(name, [sys.executable, "-S", "-c", script], limit, **options)


def test_a_hang_or_a_crash_ends_only_its_own_check():
    checks = [
        check("hangs", HANG, limit=2),
        check("crashes", "import os; print('so far'); os.kill(os.getpid(), 9)"),
        check("fails", "raise SystemExit(1)"),
        check("cannot run", "", skip="no such package"),
        check("passes", ""),
    ]

    results = {result.check.name: result for result in supervise(checks, 60, processes=1)}

    assert [result.outcome for result in results.values()] == [TIMED_OUT, FAILED, FAILED, SKIPPED, PASSED]
    assert results["crashes"].output == "so far\n\nEnded by a signal: Killed"
    child, _, stack = results["hangs"].output.partition("\n")
    assert 'File "<string>", line 1' in stack
    assert not psutil.pid_exists(int(child)) or psutil.Process(int(child)).status() == psutil.STATUS_ZOMBIE


def test_a_check_that_runs_alone_holds_the_others_back_until_the_deadline():
    checks = [check("first", ""), check("alone", HANG, gigabytes=ALONE), check("last", "")]
    assert [result.outcome for result in supervise(checks, 1.5, processes=3)] == [PASSED, TIMED_OUT, NOT_RUN]


def test_the_exit_code_tells_failures_from_missed_targets(tmp_path):
    def code(*outcomes, judge_targets=True):
        return summarise([Result(check("a", ""), outcome, 0, "") for outcome in outcomes], tmp_path, judge_targets)[1]

    assert code(PASSED, SKIPPED) == 0
    assert [code(SKIPPED), code(PASSED, FAILED), code(PASSED, TIMED_OUT), code(PASSED, NOT_RUN)] == [1] * 4
    (tmp_path / "16-bit.json").write_text(f'{{"{targets.BATCH}": 16999}}')
    assert [code(PASSED), code(PASSED, judge_targets=False), code(FAILED)] == [3, 0, 1]
