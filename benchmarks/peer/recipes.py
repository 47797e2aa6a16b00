"""The public data sets: their publishers' files, credits and licences, and the joins that make two logs of each."""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import pandas as pd

type Logs = dict[str, pd.DataFrame]


@dataclass(frozen=True)
class Recipe:
    display_name: str
    credit: str
    licence: str
    modifications: str
    base_url: str
    file_names: tuple[str, ...]
    build_logs: Callable[..., Logs]
    """Takes one path for each of `file_names`, and returns logs `a` and `b` with the key column `subject`."""


def read_csv(file: Path | IO[bytes], column_types: dict[str, str], null_text: str = "") -> pd.DataFrame:
    """Read the columns of `column_types`, in its order. Only an empty cell and `null_text` are null."""
    columns = list(column_types)
    table = pd.read_csv(file, usecols=columns, dtype=column_types, keep_default_na=False, na_values=["", null_text])
    return table[columns]


def read_zipped_csv(archive_path: Path, name: str, column_types: dict[str, str], null_text: str = "") -> pd.DataFrame:
    with zipfile.ZipFile(archive_path) as archive, archive.open(name) as file:
        return read_csv(file, column_types, null_text)


def join_attributes(rows: pd.DataFrame, attributes: pd.DataFrame, key: str | list[str]) -> pd.DataFrame:
    """Left-join `attributes`, in which `key` must be unique, and keep the order of `rows`."""
    return rows.merge(attributes, on=key, how="left", validate="many_to_one")


def build_oulad_logs(archive_path: Path) -> Logs:
    def read_table(name: str, **column_types: str) -> pd.DataFrame:
        return read_zipped_csv(archive_path, f"{name}.csv", column_types, null_text="?")

    course_key = {"code_module": "str", "code_presentation": "str"}
    enrolment_key = {"id_student": "int32", **course_key}

    submissions = read_table(
        "studentAssessment",
        id_student="int32",
        id_assessment="int32",
        date_submitted="int32",
        is_banked="bool",
        score="Int64",
    )
    assessments = read_table(
        "assessments", id_assessment="int32", **course_key, assessment_type="str", date="Int64", weight="float64"
    )
    demographics = read_table("studentInfo", **enrolment_key, gender="str", highest_education="str", disability="str")
    demographics["disability"] = demographics["disability"] == "Y"
    submissions = join_attributes(submissions, assessments.rename(columns={"date": "date_due"}), "id_assessment")
    submissions = join_attributes(submissions, demographics, list(enrolment_key))

    registrations = read_table(
        "studentRegistration", **enrolment_key, date_registration="Int64", date_unregistration="Int64"
    )
    enrolments = read_table(
        "studentInfo",
        **enrolment_key,
        num_of_prev_attempts="int32",
        studied_credits="int32",
        final_result="str",
        region="str",
        imd_band="str",
        age_band="str",
    )
    courses = read_table("courses", **course_key, module_presentation_length="int32")
    registrations = join_attributes(registrations, enrolments, list(enrolment_key))
    registrations = join_attributes(registrations, courses, list(course_key))

    new_names = {"id_student": "subject"}
    return {"a": submissions.rename(columns=new_names), "b": registrations.rename(columns=new_names)}


def build_eicu_logs(medication_path: Path, diagnosis_path: Path, patient_path: Path, hospital_path: Path) -> Logs:
    def read_table(path: Path, **column_types: str) -> pd.DataFrame:
        table = read_csv(path, {"patientunitstayid": "int64", **column_types})
        return table.rename(columns={"patientunitstayid": "subject"})

    orders = read_table(
        medication_path,
        **dict.fromkeys(["drugorderoffset", "drugstartoffset", "drugstopoffset"], "int64"),
        **dict.fromkeys(["drugname", "routeadmin", "frequency", "drugivadmixture", "drugordercancelled", "prn"], "str"),
        gtc="int64",
    )
    # `age` is text because one of its values is "> 89".
    admissions = read_table(patient_path, gender="str", age="str", admissionweight="float64", unittype="str")

    diagnoses = read_table(
        diagnosis_path,
        diagnosisoffset="int64",
        diagnosisstring="str",
        icd9code="str",
        diagnosispriority="str",
        activeupondischarge="bool",
    )
    hierarchy = diagnoses.pop("diagnosisstring").str.split("|", expand=True)
    diagnoses.insert(2, "organ_system", hierarchy[0])
    diagnoses.insert(3, "diagnosis_group", hierarchy[1])
    stays = read_table(
        patient_path, ethnicity="str", admissionheight="float64", hospitalid="int64", hospitaldischargestatus="str"
    )
    stays = join_attributes(stays, read_csv(hospital_path, {"hospitalid": "int64", "region": "str"}), "hospitalid")
    stays = stays[["subject", "ethnicity", "admissionheight", "region", "hospitaldischargestatus"]]

    return {"a": join_attributes(orders, admissions, "subject"), "b": join_attributes(diagnoses, stays, "subject")}


def build_f1_logs(archive_path: Path) -> Logs:
    def read_table(name: str, **column_types: str) -> pd.DataFrame:
        return read_zipped_csv(archive_path, f"f1db-{name}.csv", column_types)

    races = read_table("races", id="int64", date="str", circuitId="str", circuitType="str")
    races["date"] = pd.to_datetime(races["date"]).dt.date
    drivers = read_table(
        "drivers", id="str", nationalityCountryId="str", gender="str", dateOfBirth="str", countryOfBirthCountryId="str"
    )
    drivers["dateOfBirth"] = pd.to_datetime(drivers["dateOfBirth"]).dt.date

    def read_results(name: str, **column_types: str) -> pd.DataFrame:
        table = read_table(name, raceId="int64", driverId="str", positionNumber="Int64", laps="Int64", **column_types)
        table = join_attributes(table, races.rename(columns={"id": "raceId"}), "raceId")
        table = join_attributes(table, drivers.rename(columns={"id": "driverId"}), "driverId")
        return table.rename(
            columns={
                "driverId": "subject",
                "positionNumber": "position",
                "gridPositionNumber": "gridPosition",
                "nationalityCountryId": "nationality",
                "countryOfBirthCountryId": "countryOfBirth",
            }
        )

    results = read_results(
        "races-race-results",
        **dict.fromkeys(["constructorId", "engineManufacturerId", "positionText", "reasonRetired"], "str"),
        gridPositionNumber="Int64",
        points="float64",
    )
    results["status"] = results["positionText"].where(results["position"].isna(), "classified")
    result_columns = ["subject", "date", "circuitId", "constructorId", "engineManufacturerId", "gridPosition"]
    result_columns += ["position", "status", "laps", "points", "reasonRetired", "nationality", "gender"]

    lap_time_columns = ["timeMillis", "q1Millis", "q2Millis", "q3Millis"]
    qualifying = read_results(
        "races-qualifying-results", tyreManufacturerId="str", **dict.fromkeys(lap_time_columns, "float64")
    )
    qualifying["best_lap_s"] = qualifying[lap_time_columns].min(axis=1) / 1000
    qualifying_columns = ["subject", "date", "circuitType", "tyreManufacturerId", "position", "best_lap_s", "laps"]
    qualifying_columns += ["dateOfBirth", "countryOfBirth"]

    return {"a": results[result_columns], "b": qualifying[qualifying_columns]}


RECIPES = {
    "oulad": Recipe(
        display_name="Open University Learning Analytics dataset",
        credit="Kuzilek, Hlosta and Zdrahal, Scientific Data 4, 170171 (2017)",
        licence="CC BY 4.0, https://creativecommons.org/licenses/by/4.0/",
        modifications="Log a has assessment submissions and log b registrations, each joined to student attributes.",
        base_url="https://archive.ics.uci.edu/static/public/349/",
        file_names=("open+university+learning+analytics+dataset.zip",),
        build_logs=build_oulad_logs,
    ),
    "eicu": Recipe(
        display_name="eICU Collaborative Research Database Demo 2.0.1",
        credit="Pollard, Johnson, Raffa, Celi, Mark and Badawi, Scientific Data 5, 180178 (2018); PhysioNet",
        licence="ODbL 1.0, https://opendatacommons.org/licenses/odbl/1-0/",
        modifications="Log a has medication orders and log b diagnoses, each joined to attributes of the ICU stay.",
        base_url="https://physionet.org/files/eicu-crd-demo/2.0.1/",
        file_names=("medication.csv.gz", "diagnosis.csv.gz", "patient.csv.gz", "hospital.csv.gz"),
        build_logs=build_eicu_logs,
    ),
    "f1": Recipe(
        display_name="F1DB v2026.11.0",
        credit="F1DB and its contributors",
        licence="CC BY 4.0, https://creativecommons.org/licenses/by/4.0/",
        modifications="Log a has race results and log b qualifying results, each joined to race and driver attributes.",
        base_url="https://github.com/f1db/f1db/releases/download/v2026.11.0/",
        file_names=("f1db-csv.zip",),
        build_logs=build_f1_logs,
    ),
}
