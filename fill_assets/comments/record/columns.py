"""Which attribute each column comes from, its JSON type in the source, and how typed values are spelled."""

import json
import re
from datetime import datetime

ID = "comment_id"
DATE = "modify_date"
DOCKET = "docket_id"
AGENCY = "agency_code"
ATTACHMENTS = "attachments_json"
REFERENCES = "comment_reference_values_json"
DUPLICATES = "duplicate_comments"

REFERENCE_ATTRIBUTES = {
    "comment_on_document_id": "commentOnDocumentId",
    "comment_on_object_id": "commentOn",
    "original_document_id": "originalDocumentId",
}
PLAIN_ATTRIBUTES = {
    "first_name": "firstName",
    "last_name": "lastName",
    "organization": "organization",
    "category": "category",
    "subtype": "subtype",
    DUPLICATES: "duplicateComments",
    "title": "title",
    "document_type": "documentType",
    "posted_date": "postedDate",
    "receive_date": "receiveDate",
}
MAPPED = {DOCKET: "docketId", AGENCY: "agencyId", DATE: "modifyDate", **REFERENCE_ATTRIBUTES, **PLAIN_ATTRIBUTES}
"""Attributes that a part keeps in a column of their own. The rest are in its `attributes_json`."""

FILL_COLUMNS = (*REFERENCE_ATTRIBUTES, REFERENCES, *PLAIN_ATTRIBUTES, ATTACHMENTS)
NEVER_FILLED = frozenset(
    {ID, DOCKET, AGENCY, DATE, "comment", "text_content", "text_extraction_status", "pdf_extraction_results_json"}
)

UNMAPPED_TYPES: dict[str, type] = {
    "address1": str,
    "address2": str,
    "city": str,
    "country": str,
    "displayProperties": list,
    "docAbstract": str,
    "email": str,
    "fax": str,
    "field1": str,
    "field2": str,
    "fileFormats": list,
    "govAgency": str,
    "govAgencyType": str,
    "legacyId": str,
    "objectId": str,
    "openForComment": bool,
    "pageCount": int,
    "phone": str,
    "postmarkDate": str,
    "reasonWithdrawn": str,
    "restrictReason": str,
    "restrictReasonType": str,
    "stateProvinceRegion": str,
    "submitterRep": str,
    "submitterRepAddress": str,
    "submitterRepCityState": str,
    "trackingNbr": str,
    "withdrawn": bool,
    "zip": str,
}
ATTRIBUTE_TYPES = {**dict.fromkeys(MAPPED.values(), str), MAPPED[DUPLICATES]: int, **UNMAPPED_TYPES}

CONTACT_ATTRIBUTES = frozenset({"email", "phone", "fax", "address1", "address2", "submitterRepAddress"})


_INSTANT = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", re.ASCII)

compact_json = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode
"""Compact, key-sorted ASCII JSON."""


def fitting(value: int, bits: int = 32) -> int:
    if not -(1 << bits - 1) <= value < 1 << bits - 1:
        raise ValueError(f"expected a {bits}-bit integer")
    return value


def to_instant(text: str) -> datetime:
    """A UTC timestamp, from the one spelling that the source uses."""
    if not _INSTANT.fullmatch(text):
        raise ValueError("expected YYYY-MM-DDTHH:MM:SSZ")
    return datetime.fromisoformat(text)
