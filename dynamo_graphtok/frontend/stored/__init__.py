"""Stored responses, which `previous_response_id` and `item_reference` refer to."""
