"""The mathematics that operators share: each piece once, in its reference form."""
