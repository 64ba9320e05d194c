import random
from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from migration_assets.config.parameters import ScheduleSettings, business_date_in, expand
from migration_assets.model.errors import UsageError

SCHEDULED = datetime(2024, 3, 31, 3, 30, 15, tzinfo=ZoneInfo("Europe/Berlin"))  # clocks skip 02:00


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("${bizdate} $bizdate ${BizDate}", "20240330 20240330 20240330"),
        ("$cyctime $gmtdate $bizmonth", "20240331033015 20240331 202402"),
        ("${yyyy-mm-dd-1} ${yyyymmdd-7*2} ${yy/mm/dd+2}", "2024-03-29 20240316 24/04/01"),
        ("${yyyymm-3} ${yyyy-1} ${mm}", "202312 2023 03"),
        ("$[yyyymmdd-1] $[hh24:mi:ss] $[mi-15/24/60]", "20240330 03:30:15 15"),
        ("$[hh24-1/24] $[yyyymmddhh24-1-1/24]", "01 2024033002"),
        ("$[add_months(yyyymmdd,-1)] $[add_months(yyyy, 12*2)]", "20240229 2026"),
        ("'$[0].a' '$.b' $${bizdate} $bizdates", "'$[0].a' '$.b' ${bizdate} $bizdates"),
    ],
)
def test_a_parameter_has_the_value_that_dataworks_gives_it(text, expected):
    assert expand(text, SCHEDULED) == expected


@pytest.mark.parametrize(
    "text", ["${}", "${day}", "${bizdate", "$[yyyymmdd", "${hh24}", "$[dd-1/0]", "${yyyy-9999}"]
)
def test_a_bad_parameter_is_refused(text):
    with pytest.raises(ValueError, match=r"not a scheduling parameter|whole days|100 years"):
        expand(text, SCHEDULED)


def test_other_names_can_be_given_and_their_values_stay_as_they_are():
    assert expand("${partition}", SCHEDULED, {"partition": "'${bizdate}'"}) == "'${bizdate}'"


def test_the_business_date_can_be_read_back_from_a_value():
    chance, schedule = random.Random(7), ScheduleSettings(time_zone="America/Sao_Paulo")
    for _ in range(300):
        day = date(2000, 1, 1) + timedelta(chance.randrange(10_000))
        body = (
            f"{chance.choice(['yyyymmdd', 'dd.mm.yy', 'yyyy-mm-dd'])}{chance.randint(-400, 400):+}"
        )
        text = chance.choice([f"p+${{{body}}}", f"${{mm}}$[{body}]"])
        assert business_date_in(text, expand(text, schedule.scheduled_time_of(day))) == day
    assert business_date_in("${yyyymm}", "202401") is None
    assert business_date_in("${bizdate}", "20249999") is None


@pytest.mark.parametrize("text", ["today", "20240102..20240101", "19000101..20240101", "99991231"])
def test_a_bad_business_date_is_refused(text):
    with pytest.raises(UsageError, match="bizdate"):
        ScheduleSettings(bizdate=text).scheduled_times()
