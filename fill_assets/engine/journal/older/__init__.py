"""All that the formats of earlier releases need. docs/formats.md says how each differs from today's."""
