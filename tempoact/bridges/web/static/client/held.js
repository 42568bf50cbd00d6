// The fields that go in every input, and taking back those that the model refuses.

export class Held {
  fields = {};
  #applied = { fields: {} }; // the latest input that a chunk has applied
  #sent = new Map(); // by input, until it is refused or a chunk applies a later one

  add(fields) {
    this.fields = { ...this.fields, ...fields };
  }

  noteSent(input, controls, isTrial) {
    this.#sent.set(input, { fields: this.fields, controls, isTrial });
  }

  noteApplied(input) {
    this.#applied = this.#sent.get(input) ?? this.#applied;
    for (const earlier of this.#sent.keys()) if (earlier < input) this.#sent.delete(earlier);
  }

  /** The bridge keeps each world's own prompt. */
  dropPrompt() {
    this.#sent.clear();
    this.fields = without(this.fields, "prompt");
    this.#applied = { ...this.#applied, fields: without(this.#applied.fields, "prompt") };
  }

  /**
   * A refusal can overtake the chunks of earlier inputs, and may be of the keys alone. So new fields
   * first get a trial beside controls that are known to be good, and go back only if that fails too.
   * Returns `{ trial }` with the controls for that, or `{ hasChanged }`. Both say if this `wasTrial`.
   */
  takeRefusal(input, restingControls) {
    const refused = this.#sent.get(input);
    this.#sent.delete(input);
    if (!refused) return {};
    const differs = ({ fields }, field) => !Object.is(fields[field], refused.fields[field]);
    const isSuspect = (field) => !differs(this, field) && differs(this.#applied, field);
    const suspects = Object.keys(refused.fields).filter(isSuspect);
    const wasTrial = refused.isTrial;
    if (!suspects.length) return { wasTrial };
    const good = this.#applied.controls ?? restingControls;
    if (!wasTrial && JSON.stringify(good) !== JSON.stringify(refused.controls)) return { trial: good };
    const earlier = [...this.#sent].filter(([id]) => id < input).map(([, sent]) => sent);
    const isOther = (sent) => suspects.some((field) => differs(sent, field));
    const { fields } = earlier.reverse().find(isOther) ?? this.#applied;
    for (const field of suspects) {
      this.fields = field in fields ? { ...this.fields, [field]: fields[field] } : without(this.fields, field);
    }
    return { hasChanged: true, wasTrial };
  }
}

function without(fields, field) {
  const { [field]: _, ...others } = fields;
  return others;
}
