def test_first(scenario):
    scenario.create_events()
    scenario.cli("plan")
    scenario.run()
    scenario.assert_same("SELECT * FROM $db.events")
    scenario.verify()
