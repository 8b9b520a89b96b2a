"""The page at `/`: plain HTML, CSS and JavaScript modules over the public routes."""
