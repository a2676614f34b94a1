"""Which attribute each column comes from, and the JSON type that the source states it in."""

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
