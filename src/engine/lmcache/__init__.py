"""The connector to LMCache's stores, in which a prefix can outlive an engine and be shared by several."""
