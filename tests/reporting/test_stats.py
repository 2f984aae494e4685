from asyncrl.reporting.ledger import Ledger
from asyncrl.reporting.stats import CrewReport, LearnerReport
from tests.toys import balances


def ledger_with(steps):
    ledger = Ledger(crews=1)
    ledger.note_crew(0, CrewReport(actors=2, steps=steps, pending_steps=10))
    ledger.note_learners([LearnerReport(trained_steps=60, pending_steps=30)])
    return ledger


def test_the_ledger_balances_only_if_the_separate_counts_agree():
    assert balances(ledger_with(100).stats())
    assert not balances(ledger_with(101).stats())


def test_what_a_dead_process_held_is_lost():
    ledger = ledger_with(100)
    ledger.write_off_crew(0)
    ledger.settle()
    assert (ledger.stats().lost_steps, ledger.stats().actors) == (10, 0)
    ledger.write_off_learners()
    ledger.settle()
    assert ledger.stats().lost_steps == 40
    assert balances(ledger.stats())


def test_each_episode_enters_the_mean_once_and_only_the_last_100_count():
    ledger = Ledger(crews=2)
    for _ in range(3):
        ledger.note_crew(0, CrewReport(episodes=1, recent_returns=[1.0]))
    ledger.note_crew(1, CrewReport(episodes=1, recent_returns=[3.0]))
    assert ledger.stats().mean_return == 2
    ledger.note_crew(0, CrewReport(episodes=500, recent_returns=[7.0] * 100))
    assert (ledger.stats().mean_return, ledger.stats().episodes) == (7, 501)
