"""Write the made-up logs ads.csv and orders.csv to the current directory.

Each user has a hidden interest that determines most of its ad topics and order departments, which links the logs.
"""

import csv
import random
from datetime import date, timedelta
from pathlib import Path

DEPARTMENT_BY_TOPIC = {"cooking": "kitchen", "fitness": "sports", "gaming": "electronics", "travel": "luggage"}
MEDIAN_AMOUNT_BY_DEPARTMENT = {"kitchen": 25, "sports": 45, "electronics": 120, "luggage": 80}
TOPIC_WEIGHTS_BY_AGE_GROUP = {"18-29": [1, 3, 5, 2], "30-49": [3, 3, 2, 3], "50+": [5, 1, 1, 4]}
TOPICS = list(DEPARTMENT_BY_TOPIC)
STORES = [104, 117, 230, 305, 412]


def sample_dates(rng: random.Random, max_count: int) -> list[date]:
    return sorted(date(2026, 3, 1) + timedelta(days=rng.randrange(61)) for _ in range(rng.randint(1, max_count)))


def sample_topic(rng: random.Random, interest: str) -> str:
    return interest if rng.random() < 0.85 else rng.choice(TOPICS)


def write_csv(path: Path, header: list[str], rows: list[tuple]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])


def main() -> None:
    rng, ads, orders = random.Random(0), [], []
    for user_id in range(1, 701):
        age_group = rng.choice(list(TOPIC_WEIGHTS_BY_AGE_GROUP))
        [interest] = rng.choices(TOPICS, TOPIC_WEIGHTS_BY_AGE_GROUP[age_group])
        [parties] = rng.choices([("ads", "shop"), ("ads",), ("shop",)], [70, 15, 15])
        if "ads" in parties:
            for shown_on in sample_dates(rng, 6):
                topic = sample_topic(rng, interest)
                clicked = rng.random() < (0.3 if topic == interest else 0.05)
                ads.append((user_id, age_group, shown_on, topic, str(clicked).lower()))
        if "shop" in parties:
            store = rng.choice(STORES)
            for ordered_on in sample_dates(rng, 4):
                department = DEPARTMENT_BY_TOPIC[sample_topic(rng, interest)]
                amount = MEDIAN_AMOUNT_BY_DEPARTMENT[department] * rng.lognormvariate(0, 0.3)
                orders.append((user_id, store, ordered_on, department, f"{amount:.2f}"))
    write_csv(Path("ads.csv"), ["user_id", "age_group", "shown_on", "topic", "clicked"], ads)
    write_csv(Path("orders.csv"), ["user_id", "store", "ordered_on", "department", "amount"], orders)


if __name__ == "__main__":
    main()
