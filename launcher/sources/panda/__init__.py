"""The PanDA pilot API. Nothing outside this folder knows its words."""
