"""What the adapters need to look at JSON that they leave undecoded."""

from msgspec import Raw, json

NULL = Raw(b"null")
QUOTE = ord('"')

raw_fields = json.Decoder(dict[str, Raw]).decode
