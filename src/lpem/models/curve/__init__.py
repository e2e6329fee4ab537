"""A static function of parameters, as `nls` fits it."""
