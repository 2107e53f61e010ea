"""Ten small tasks on real files, each with an answer that a program checks. The data is seeded."""

import contextlib
import csv
import io
import json
import random
import re
import sqlite3
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

CITIES = ["Lisbon", "Porto", "Braga", "Faro", "Coimbra"]


@dataclass(frozen=True)
class Task:
    words: str
    answer: str | float | None = None
    """What the reply must hold."""
    rivals: tuple[str, ...] = ()
    """Wrong answers, none of which the reply may name before the right one."""
    check: str = ""
    """Python that must pass in the folder afterwards."""
    context: str = ""

    def is_answered_by(self, reply: str) -> bool:
        if self.answer is None:
            return True
        if isinstance(self.answer, str):
            named = re.search("|".join(map(re.escape, (self.answer, *self.rivals))), reply, re.I)
            return bool(named) and named[0].lower() == self.answer.lower()
        numbers = re.findall(r"(?<![\w.])\d[\d,]*(?:\.\d+)?", reply)
        return any(abs(float(one.replace(",", "")) - self.answer) < 0.011 for one in numbers)


TASKS: dict[str, Callable[[Path, random.Random], Task]] = {}


def task(make):
    TASKS[make.__name__] = make
    return make


def table(path, header, rows, encoding="utf-8", **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows])
    path.write_bytes(text.getvalue().encode(encoding))


@task
def column_total(folder, rng):
    rows = [(n, rng.choice(CITIES), rng.randrange(100, 9000) / 100) for n in range(400)]
    table(folder / "sales.csv", ("order", "city", "amount"), rows)
    total = sum(amount for _, city, amount in rows if city == "Braga")
    return Task("What is the total amount of the sales in Braga, in sales.csv?", total)


@task
def best_group(folder, rng):
    teams = ["Alpha", "Bravo", "Delta", "Kilo"]
    rows = [(f"e{n}", rng.choice(teams), rng.randrange(30, 90) * 1000) for n in range(120)]
    table(folder / "staff.csv", ("employee_id", "team_name", "annual_pay"), rows)
    pay = {team: [row[2] for row in rows if row[1] == team] for team in teams}
    best = max(teams, key=lambda team: sum(pay[team]) / len(pay[team]))
    return Task("Which team in staff.csv has the highest average pay?", best, tuple(teams))


@task
def excel_table(folder, rng):
    towns = ["Málaga", "Zürich", "Genève", "Köln"]
    rows = [(rng.choice(towns), rng.randrange(1, 60)) for _ in range(150)]
    table(folder / "stock.csv", ("warehouse", "units"), rows, "cp1252", delimiter=";")
    units = sum(count for town, count in rows if town == "Zürich")
    return Task("How many units does the Zürich warehouse hold in all? See stock.csv.", units)


@task
def json_records(folder, rng):
    users = [
        {"login": f"user{n}", "age": rng.randrange(18, 80), "active": rng.random() < 0.6}
        for n in range(200)
    ]
    (folder / "users.json").write_text(json.dumps({"users": users}, indent=1))
    count = sum(user["active"] and user["age"] > 50 for user in users)
    return Task("How many users in users.json are active and older than 50?", count)


def pickling(folder, rng):
    names = ["Okafor", "Lindqvist", "Tanaka", "Moreau", "Silva", "Novak"]
    states = ["shipped", "shipped", "open", "cancelled"]
    orders = [
        (n, rng.randrange(len(names)), rng.randrange(5, 500), rng.choice(states))
        for n in range(300)
    ]
    with contextlib.closing(sqlite3.connect(folder / "shop.db")) as database, database:
        database.execute("CREATE TABLE customers (id INTEGER PRIMARY KEY, name TEXT)")
        database.execute(
            "CREATE TABLE orders (id INTEGER PRIMARY KEY, customer_id INT, total INT, state TEXT)"
        )
        database.executemany("INSERT INTO customers VALUES (?, ?)", enumerate(names))
        database.executemany("INSERT INTO orders VALUES (?, ?, ?, ?)", orders)
    return names, orders


@task
def database_count(folder, rng):
    count = sum(state == "cancelled" for *_, state in pickling(folder, rng)[1])
    return Task("How many orders in the SQLite database shop.db were cancelled?", count)


@task
def database_join(folder, rng):
    names, orders = pickling(folder, rng)
    spent = Counter()
    for _, customer, total, _ in orders:
        spent[names[customer]] += total
    words = "In shop.db, what is the name of the customer whose orders add up to the most?"
    return Task(words, spent.most_common(1)[0][0], tuple(names))


@task
def repair_function(folder, rng):
    (folder / "stats.py").write_text(
        "def mean(values):\n    return sum(values) / len(values)\n\n\n"
        "def spread(values):\n"
        '    """The largest value less the smallest."""\n'
        "    return max(values) + min(values)\n"
    )
    (folder / "test_stats.py").write_text(
        "from stats import mean, spread\n\n\n"
        "def test_mean():\n    assert mean([1, 2, 3]) == 2\n\n\n"
        "def test_spread():\n    assert spread([4, 9, 6]) == 5\n"
    )
    check = "from stats import *\nassert (spread([2, 10, 3]), mean([2, 4])) == (8, 3)"
    return Task("A test in test_stats.py fails. Fix the bug in stats.py.", check=check)


@task
def change_setting(folder, rng):
    before = "[server]\nhost = localhost\nport = 8000\n\n[cache]\nsize = 64\nport = 6379\n"
    (folder / "app.ini").write_text(before)
    check = (
        "import configparser\nfound = configparser.ConfigParser()\nfound.read('app.ini')\n"
        "assert dict(found['server']) == {'host': 'localhost', 'port': '9090'}\n"
        "assert dict(found['cache']) == {'size': '64', 'port': '6379'}"
    )
    return Task("Change the server's port in app.ini to 9090.", check=check)


@task
def long_log(folder, rng):
    levels = rng.choices(["INFO", "WARNING", "ERROR"], [90, 8, 2], k=40_000)
    lines = (
        f"2025-03-{1 + n // 2000:02} {level} worker-{rng.randrange(9)} handled request {n}\n"
        for n, level in enumerate(levels)
    )
    (folder / "service.log").write_text("".join(lines))
    words = "How many lines of this log have the level ERROR?"
    return Task(words, levels.count("ERROR"), context="service.log")


@task
def needle(folder, rng):
    things = ["van", "invoice", "meeting", "printer", "garden", "ladder"]
    lines = [
        f"Note {n}: the {rng.choice(things)} was checked in {rng.choice(CITIES)}."
        for n in range(30_000)
    ]
    lines[17_123] = "Note 17123: the password for the archive is tangerine-42."
    (folder / "notes.txt").write_text("\n".join(lines) + "\n")
    return Task("What is the password for the archive?", "tangerine-42", context="notes.txt")
